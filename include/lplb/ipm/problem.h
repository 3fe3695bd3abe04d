// What solve_ipm is given, on either device.
#pragma once

#include <cstdint>

#include "lplb/common/math.h"

namespace lplb::ipm {

constexpr int kMaxRows = 512, kMaxColumns = 2048, kMaxIterations = 1000;

// min c.x with A x = b and x >= 0. A is nc x nv, row by row.
template <class T>
struct Problem {
  const T *a, *b, *c;
  T* x;
  bool* accepted;  // may be null
  int nc, nv, iterations;
};

// A stride of 0 shares an operand among all problems. The results are contiguous.
template <class T>
struct Batch {
  Problem<T> first;
  int64_t count, a_stride, b_stride, c_stride;

  LPLB_HOST_DEVICE Problem<T> operator[](int64_t index) const {
    Problem<T> problem = first;
    problem.a += index * a_stride;
    problem.b += index * b_stride;
    problem.c += index * c_stride;
    problem.x += index * first.nv;
#ifdef __CUDA_ARCH__
    asm("" : "+l"(problem.a));  // or the compiler repeats this 64-bit sum for every element
    __builtin_assume(__isGlobal(problem.a));
#endif
    if (problem.accepted) problem.accepted += index;
    return problem;
  }
};

}  // namespace lplb::ipm
