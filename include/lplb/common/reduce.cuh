// Reductions over a warp and over a block. Their order is fixed, so their bits are too.
#pragma once

#include <cuda_runtime.h>

#include <type_traits>

namespace lplb {

constexpr unsigned kFullWarp = 0xffffffffu;

__device__ __forceinline__ int lane_id() { return threadIdx.x % 32; }

// The shuffle tells the compiler that a branch on the result never splits a warp.
__device__ __forceinline__ int warp_id() { return __shfl_sync(kFullWarp, threadIdx.x / 32, 0); }

struct Sum {
  template <class T>
  __device__ __forceinline__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <class T>
  __device__ __forceinline__ T operator()(T a, T b) const {
    return max(a, b);
  }
};

// Each aligned run of kLanes lanes gets its own results. The values are shuffled side by side.
template <int kLanes = 32, class Combine, class... T>
__device__ __forceinline__ void reduce_warp(Combine combine, T&... values) {
#pragma unroll
  for (int distance = kLanes / 2; distance; distance /= 2)
    ((values = combine(values, __shfl_xor_sync(kFullWarp, values, distance))), ...);
}

template <class... T>
  requires(std::is_same_v<T, unsigned> && ...)
__device__ __forceinline__ void reduce_warp(Max, T&... values) {
  ((values = __reduce_max_sync(kFullWarp, values)), ...);
}

template <int kLanes = 32, class T>
__device__ __forceinline__ T warp_sum(T value) {
  reduce_warp<kLanes>(Sum{}, value);
  return value;
}

// Every thread of a block of `warps` warps calls, passes one barrier and gets the same bits, so all
// take the same branches. `partial` is shared memory for each value of each warp, and needs another
// barrier before it is used again.
template <class Combine, class T, class... Others>
__device__ __forceinline__ void reduce_block(Combine combine, void* partial, int warps, T& first,
                                             Others&... others) {
  constexpr int kCount = 1 + sizeof...(Others);
  T* const values[] = {&first, &others...};
  const auto of_warp = static_cast<T(*)[kCount]>(partial);
  reduce_warp(combine, first, others...);
#pragma unroll
  for (int k = 0; k < kCount; ++k)
    if (lane_id() == 0) of_warp[threadIdx.x / 32][k] = *values[k];
  __syncthreads();
  if constexpr (std::is_unsigned_v<T>) {
#pragma unroll
    for (int k = 0; k < kCount; ++k) *values[k] = lane_id() < warps ? of_warp[lane_id()][k] : 0;
    reduce_warp(combine, first, others...);
  } else {  // small LPs have few warps, for which a loop is faster than more shuffles
#pragma unroll
    for (int k = 0; k < kCount; ++k) *values[k] = of_warp[0][k];
#pragma unroll 1
    for (int warp = 1; warp < warps; ++warp)
#pragma unroll
      for (int k = 0; k < kCount; ++k) *values[k] = combine(*values[k], of_warp[warp][k]);
  }
}

// Magnitudes order like their bits, with NaN above infinity, so NaN is kept.
__device__ __forceinline__ unsigned magnitude_bits(float value) {
  return __float_as_uint(value) & 0x7fffffffu;
}

__device__ __forceinline__ float max_magnitude(float a, float b) {
  return __uint_as_float(max(magnitude_bits(a), magnitude_bits(b)));
}

// The shared memory of reduce_block(), for a block of a fixed size.
template <int kThreads>
class BlockReduction {
 public:
  __device__ __forceinline__ float sum(float value) {
    reduce_block(Sum{}, partial_, kWarps, value);
    return value;
  }

  __device__ __forceinline__ float max_magnitude(float value) {
    unsigned bits = magnitude_bits(value);
    reduce_block(Max{}, partial_, kWarps, bits);
    return __uint_as_float(bits);
  }

 private:
  static constexpr int kWarps = kThreads / 32;

  alignas(float) char partial_[kWarps * sizeof(float)];
};

}  // namespace lplb
