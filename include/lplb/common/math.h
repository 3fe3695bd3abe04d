// Arithmetic that host and device code share.
#pragma once

#include <cmath>

#ifdef __CUDACC__
#define LPLB_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define LPLB_HOST_DEVICE inline
#endif

namespace lplb {

template <class Int>
LPLB_HOST_DEVICE constexpr Int ceil_div(Int value, int divisor) {
  return (value + divisor - 1) / divisor;
}

template <class Int>
LPLB_HOST_DEVICE constexpr Int round_up(Int value, int multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <class T>
LPLB_HOST_DEVICE constexpr T least(T a, T b) {
  return b < a ? b : a;
}

template <class T>
LPLB_HOST_DEVICE constexpr T greatest(T a, T b) {
  return a < b ? b : a;
}

template <class T>
LPLB_HOST_DEVICE T magnitude(T value) {
  return std::fabs(value);
}

template <class T>
LPLB_HOST_DEVICE bool is_finite(T value) {
  return magnitude(value) < T(INFINITY);
}

}  // namespace lplb
