// A Team runs code that is written once for both devices. This one is a thread block, and
// csrc/common/serial_team.h has the CPU's. Every member calls every function but the atomics.
#pragma once

#include "lplb/common/arena.h"
#include "lplb/common/reduce.cuh"

namespace lplb {

class BlockTeam {
 public:
  LPLB_HOST_DEVICE explicit BlockTeam(Arena& shared) : partial_(shared.take<uint64_t>(32)) {}

  // Shares out the indices below `count`. An index always goes to the same member. No barrier.
  template <class Visit>
  __device__ __forceinline__ void each(int count, Visit visit) const {
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += blockDim.x) visit(i);
  }

  // These four are barriers.
  __device__ __forceinline__ void sync() const { __syncthreads(); }
  __device__ __forceinline__ bool any(bool mine) const { return __syncthreads_or(mine); }
  __device__ __forceinline__ uint64_t sum(uint64_t mine) const {
    return reduce(mine, [](uint64_t value) { return warp_sum(value); });
  }
  __device__ __forceinline__ uint32_t max(uint32_t mine) const {
    return reduce(mine, [](uint32_t value) { return __reduce_max_sync(kFullWarp, value); });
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

  uint64_t* partial_;
};

}  // namespace lplb
