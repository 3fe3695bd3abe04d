// What solve_ipm is given, on either device.
#pragma once

#include "lplb/common/programs.h"

namespace lplb::ipm {

template <class T>
struct Problem : Program<T> {
  T* x;
  bool* accepted;  // may be null
  int iterations;
};

// The results are contiguous.
template <class T>
struct Batch : Programs<T> {
  T* x;
  bool* accepted;
  int iterations;

  LPLB_HOST_DEVICE Problem<T> operator[](int64_t index) const {
    return {Programs<T>::operator[](index), x + index * this->first.nv,
            accepted ? accepted + index : nullptr, iterations};
  }
};

}  // namespace lplb::ipm
