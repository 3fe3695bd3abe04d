// A Team runs code that is written once for both devices. These are a thread block and its parts,
// and csrc/common/serial_team.h has the CPU's. Every member calls every function but the atomics.
#pragma once

#include <cstdint>
#include <type_traits>

#include "lplb/common/arena.h"
#include "lplb/common/reduce.cuh"

namespace lplb {

// Each returns the old value. Integer atomics commute, so the outcome is the same in any order.
struct Atomics {
  template <class T>
  __device__ __forceinline__ static T add(T& target, std::type_identity_t<T> value) {
    return atomicAdd(&target, value);
  }
  __device__ __forceinline__ static uint32_t lower(uint32_t& target, uint32_t value) {
    return atomicMin(&target, value);
  }
  __device__ __forceinline__ static uint32_t raise(uint32_t& target, uint32_t value) {
    return atomicMax(&target, value);
  }
  __device__ __forceinline__ static uint32_t set_bits(uint32_t& target, uint32_t bits) {
    return atomicOr(&target, bits);
  }
};

class BlockTeam : public Atomics {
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

  // These four are barriers.
  __device__ __forceinline__ void sync() const { __syncthreads(); }
  __device__ __forceinline__ bool any(bool mine) const { return __syncthreads_or(mine); }
  template <class... T>
  __device__ __forceinline__ void sums(T&... mine) const {
    reduce_block(Sum{}, partial_, blockDim.x / 32, mine...);
    __syncthreads();
  }
  template <class... T>
  __device__ __forceinline__ void maxima(T&... mine) const {
    reduce_block(Max{}, partial_, blockDim.x / 32, mine...);
    __syncthreads();
  }

 private:
  uint64_t* partial_;
};

// The first kThreads of a block, while the others do something else. It has no reductions.
template <int kThreads>
struct LeadingTeam : Atomics {
  template <class Visit>
  __device__ __forceinline__ void each(int count, Visit visit) const {
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += kThreads) visit(i);
  }

  __device__ __forceinline__ void sync() const { __barrier_sync_count(1, kThreads); }
};

// Any one warp.
struct WarpTeam : Atomics {
  template <class Visit>
  __device__ __forceinline__ void each(int count, Visit visit) const {
#pragma unroll 1
    for (int i = lane_id(); i < count; i += 32) visit(i);
  }

  __device__ __forceinline__ void sync() const { __syncwarp(); }
  __device__ __forceinline__ bool any(bool mine) const {
    __syncwarp();
    return __any_sync(kFullWarp, mine);
  }
  template <class... T>
  __device__ __forceinline__ void sums(T&... mine) const {
    __syncwarp();
    ((mine = __reduce_add_sync(kFullWarp, mine)), ...);
  }
  template <class... T>
  __device__ __forceinline__ void maxima(T&... mine) const {
    __syncwarp();
    ((mine = __reduce_max_sync(kFullWarp, mine)), ...);
  }
};

}  // namespace lplb
