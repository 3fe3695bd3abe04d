// Arithmetic that host and device code share, and the macros that let one function serve both.
#pragma once

// CUDA 13.0 has no <cuda/std/algorithm> yet.
#include <cuda/std/__algorithm/max.h>
#include <cuda/std/__algorithm/min.h>

#include <cmath>
#include <cstdint>
#include <cuda/cmath>
#include <cuda/std/bit>
#include <cuda/std/cmath>
#include <limits>
#include <type_traits>

#ifdef __CUDACC__
#define LPLB_HOST_DEVICE __host__ __device__ __forceinline__
#define LPLB_NOT_INLINED __host__ __device__ __noinline__
#else
#define LPLB_HOST_DEVICE inline
#define LPLB_NOT_INLINED
#endif

// Put before a loop, these forbid and demand unrolling on a GPU, and do nothing on a CPU. Unrolling
// does not always pay: code that runs only a few times can take longer to fetch than to execute.
#ifdef __CUDA_ARCH__
#define LPLB_ROLLED _Pragma("unroll 1")
#define LPLB_UNROLLED _Pragma("unroll")
#else
#define LPLB_ROLLED
#define LPLB_UNROLLED
#endif

namespace lplb {

using cuda::ceil_div, cuda::round_up;
using cuda::std::bit_width, cuda::std::popcount;
using cuda::std::fabs, cuda::std::isfinite, cuda::std::max, cuda::std::min;

constexpr int kWordBits = 32;  // in each uint32_t of a bit set

template <class T>
inline constexpr T kEpsilon = std::numeric_limits<T>::epsilon();

// Returns `value`, which has 32 bits, but hides its origin from nvcc. That keeps its computation
// from sinking into a later branch, and what depends on it from being hoisted out of a loop.
template <class T>
LPLB_HOST_DEVICE T opaque(T value) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<T, float>)
    asm volatile("" : "+f"(value));
  else
    asm volatile("" : "+r"(value));
#endif
  return value;
}

// Binary search: the first index in [low, high) that passes `test`, or `high` if none does. Once an
// index passes, all later ones must pass too.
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

// 1 / value. On a GPU it avoids the branch of an exact division. In exchange it may be off by a
// unit in the last place, and may flush a subnormal value or result to 0.
template <class T>
LPLB_HOST_DEVICE T reciprocal(T value) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 4) {
    return __fdividef(1, value);
  } else {
    // The instruction gives 20 correct bits. With e = 1 - value * guess, the exact result is
    // guess * (1 + e + e^2 + ...), and the terms up to e^2 triple those bits. For 0 or infinity,
    // e is NaN, and the guess is already right.
    double guess;
    asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(guess) : "d"(value));
    const double error = fma(-value, guess, 1.0);
    return isfinite(error) ? fma(guess, fma(error, error, error), guess) : guess;
  }
#else
  return 1 / value;
#endif
}

// reciprocal() in one instruction, which is for float only on a GPU. Neither the value nor its
// reciprocal may be subnormal.
template <class T>
LPLB_HOST_DEVICE T quick_reciprocal(T value) {
#ifdef __CUDA_ARCH__
  static_assert(sizeof(T) == 4);
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
#else
  return 1 / value;
#endif
}

}  // namespace lplb
