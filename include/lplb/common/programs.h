// Linear programs in standard form, as both solvers are given them on either device.
#pragma once

#include <cstdint>

#include "lplb/common/math.h"

namespace lplb {

constexpr int kMaxRows = 512, kMaxColumns = 2048, kMaxIterations = 1000;

// min c.x with A x = b and x >= 0. A is nc x nv, row by row.
template <class T>
struct Program {
  const T *a, *b, *c;
  int nc, nv;
};

// A stride of 0 shares an operand among all programs.
template <class T>
struct Programs {
  Program<T> first;
  int64_t count, a_stride, b_stride, c_stride;

  LPLB_HOST_DEVICE Program<T> operator[](int64_t index) const {
    Program<T> program = first;
    program.a += index * a_stride;
    program.b += index * b_stride;
    program.c += index * c_stride;
#ifdef __CUDA_ARCH__
    asm("" : "+l"(program.a));  // or the compiler repeats this 64-bit sum for every element
    __builtin_assume(__isGlobal(program.a));
#endif
    return program;
  }
};

}  // namespace lplb
