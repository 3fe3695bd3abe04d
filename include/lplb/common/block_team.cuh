// A Team runs code that is written once for both devices. This one is a thread block, and
// csrc/common/serial_team.h has the CPU's. Every member calls every function but the atomics.
#pragma once

#include <cstdint>

#include "lplb/common/arena.h"
#include "lplb/common/reduce.cuh"

namespace lplb {

class BlockTeam {
 public:
  // `most_reduced` is the most values that sums() or maxima() will be given.
  LPLB_HOST_DEVICE explicit BlockTeam(Arena& shared, int most_reduced = 1)
      : partial_(shared.take<uint64_t>(32 * most_reduced)) {}

  // Shares out the indices below `count`. An index always goes to the same member. No barrier.
  template <class Visit>
  __device__ __forceinline__ void each(int count, Visit visit) const {
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += blockDim.x) visit(i);
  }

  // These six are barriers.
  __device__ __forceinline__ void sync() const { __syncthreads(); }
  __device__ __forceinline__ bool any(bool mine) const { return __syncthreads_or(mine); }
  __device__ __forceinline__ uint64_t sum(uint64_t mine) const {
    return reduce(mine, [](uint64_t value) { return warp_sum(value); });
  }
  __device__ __forceinline__ uint32_t max(uint32_t mine) const {
    return reduce(mine, [](uint32_t value) { return __reduce_max_sync(kFullWarp, value); });
  }
  template <class... T>
  __device__ __forceinline__ void sums(T&... mine) const {
    reduce_each([](auto a, auto b) { return a + b; }, mine...);
  }
  template <class... T>
  __device__ __forceinline__ void maxima(T&... mine) const {
    reduce_each([](auto a, auto b) { return fmax(a, b); }, mine...);
  }

  // Integer atomics commute, so the outcome does not depend on their order.
  __device__ __forceinline__ static void add(uint32_t& target, uint32_t value) {
    atomicAdd(&target, value);
  }
  __device__ __forceinline__ static bool lower(int& target, int value) {
    return atomicMin(&target, value) > value;
  }

 private:
  template <class OverWarp>
  __device__ __forceinline__ uint64_t reduce(uint64_t mine, OverWarp over_warp) const {
    mine = over_warp(mine);
    if (lane_id() == 0) partial_[threadIdx.x / 32] = mine;
    __syncthreads();
    const uint64_t result = over_warp(32 * lane_id() < blockDim.x ? partial_[lane_id()] : 0);
    __syncthreads();
    return result;
  }

  // For floating point, which has no instruction that reduces a warp. Every member gets the same
  // bits, so all take the same branches.
  template <class Combine, class T, class... Others>
  __device__ __forceinline__ void reduce_each(Combine combine, T& first, Others&... others) const {
    constexpr int kCount = 1 + sizeof...(Others);
    T* const values[] = {&first, &others...};
    const auto partial = reinterpret_cast<T(*)[kCount]>(partial_);
#pragma unroll
    for (int distance = 16; distance; distance /= 2)
#pragma unroll
      for (T* value : values)
        *value = combine(*value, __shfl_xor_sync(kFullWarp, *value, distance));
#pragma unroll
    for (int k = 0; k < kCount; ++k)
      if (lane_id() == 0) partial[threadIdx.x / 32][k] = *values[k];
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kCount; ++k) *values[k] = partial[0][k];
#pragma unroll 1
    for (int warp = 1; warp < blockDim.x / 32; ++warp)
#pragma unroll
      for (int k = 0; k < kCount; ++k) *values[k] = combine(*values[k], partial[warp][k]);
    __syncthreads();
  }

  uint64_t* partial_;
};

}  // namespace lplb
