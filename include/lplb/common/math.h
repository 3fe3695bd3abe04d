// Arithmetic that host and device code share.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define LPLB_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define LPLB_HOST_DEVICE inline
#endif

// Before a loop. A short one's unrolled code can take a GPU longer to fetch than to run.
#ifdef __CUDA_ARCH__
#define LPLB_ROLLED _Pragma("unroll 1")
#define LPLB_UNROLLED _Pragma("unroll")
#else
#define LPLB_ROLLED
#define LPLB_UNROLLED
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

LPLB_HOST_DEVICE int count_bits(uint32_t word) {
#ifdef __CUDA_ARCH__
  return __popc(word);
#else
  return std::popcount(word);
#endif
}

LPLB_HOST_DEVICE int bit_width(uint32_t word) {
#ifdef __CUDA_ARCH__
  return 32 - __clz(word);
#else
  return std::bit_width(word);
#endif
}

// The first index from `low` on that passes a test which later ones pass too, or else `high`.
template <class Test>
LPLB_HOST_DEVICE int first_where(int low, int high, Test test) {
  while (low < high) {
    const int middle = (low + high) >> 1;
    if (test(middle))
      high = middle;
    else
      low = middle + 1;
  }
  return low;
}

template <class T>
LPLB_HOST_DEVICE T magnitude(T value) {
  return std::fabs(value);
}

// A GPU's is one instruction in float, and may be off by a unit of the last place.
template <class T>
LPLB_HOST_DEVICE T reciprocal(T value) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 4) return __fdividef(1, value);
#endif
  return 1 / value;
}

template <class T>
LPLB_HOST_DEVICE bool is_finite(T value) {
  return magnitude(value) < T(INFINITY);
}

}  // namespace lplb
