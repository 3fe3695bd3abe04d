// Reductions over a warp and over a block. Their order is fixed, so their bits are too.
#pragma once

#include <cuda_runtime.h>

namespace lplb {

constexpr unsigned kFullWarp = 0xffffffffu;

__device__ __forceinline__ int lane_id() { return threadIdx.x % 32; }

// The shuffle tells the compiler that a branch on the result never splits a warp.
__device__ __forceinline__ int warp_id() { return __shfl_sync(kFullWarp, threadIdx.x / 32, 0); }

// Each aligned run of kLanes lanes gets its own sum.
template <int kLanes = 32, class T>
__device__ __forceinline__ T warp_sum(T value) {
#pragma unroll
  for (int distance = kLanes / 2; distance; distance /= 2)
    value += __shfl_xor_sync(kFullWarp, value, distance);
  return value;
}

// Magnitudes order like their bits, with NaN above infinity: one instruction, and NaN is kept.
__device__ __forceinline__ float warp_max_magnitude(float value) {
  return __uint_as_float(__reduce_max_sync(kFullWarp, __float_as_uint(value) & 0x7fffffffu));
}

__device__ __forceinline__ float max_magnitude(float a, float b) {
  return __uint_as_float(max(__float_as_uint(a) & 0x7fffffffu, __float_as_uint(b) & 0x7fffffffu));
}

// Lives in shared memory. Every thread of the block calls, passes one barrier and gets the result.
// Another barrier must come before the same object is used again.
template <int kThreads>
class BlockReduction {
 public:
  __device__ __forceinline__ float sum(float value) { return warp_sum(gather(warp_sum(value))); }

  __device__ __forceinline__ float max_magnitude(float value) {
    return warp_max_magnitude(gather(warp_max_magnitude(value)));
  }

 private:
  static constexpr int kWarps = kThreads / 32;

  __device__ __forceinline__ float gather(float of_my_warp) {
    if (lane_id() == 0) partial_[threadIdx.x / 32] = of_my_warp;
    __syncthreads();
    return lane_id() < kWarps ? partial_[lane_id()] : 0.f;
  }

  float partial_[kWarps];
};

}  // namespace lplb
