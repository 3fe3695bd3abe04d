// Picks of each expert. The blocks are one cluster, and add up their histograms through shared
// memory, so the result needs no clearing beforehand.
#pragma once

#include <cooperative_groups.h>

#include "lplb/balance/inputs.h"
#include "lplb/common/launch.cuh"

namespace lplb::balance {

// Calls `count(id)` for the ids at first, first + step, ... below `end`.
template <int kInFlight, class Count>
__device__ __forceinline__ void for_each_id(Integers ids, int64_t first, int64_t end, int step,
                                            Count count) {
  ids.visit([&](auto* values) {
#pragma unroll 1
    for (int64_t at = first; at < end; at += kInFlight * step) {
      std::decay_t<decltype(*values)> loaded[kInFlight];
#pragma unroll
      for (int k = 0; k < kInFlight; ++k)
        loaded[k] = at + k * step < end ? values[at + k * step] : -1;
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) count(loaded[k]);
    }
  });
}

template <int kThreads>
__global__ __launch_bounds__(kThreads) void count_kernel(const CountArguments arguments) {
  uint32_t* const histogram = &shared_memory<uint32_t>();
  for (int expert = threadIdx.x; expert < arguments.experts; expert += kThreads)
    histogram[expert] = 0;
  __syncthreads();
  wait_for_previous_kernel();
  const int64_t valid = arguments.picks.valid_size();
  for_each_id<4>(arguments.picks.ids, blockIdx.x * kThreads + threadIdx.x, valid,
                 gridDim.x * kThreads, [&](auto id) {
                   if (is_routed(id, arguments.experts)) atomicAdd(&histogram[id], 1);
                 });

  if (gridDim.x > 1) {
    const auto cluster = cooperative_groups::this_cluster();
    cluster.sync();
    if (blockIdx.x > 0)
      for (int expert = threadIdx.x; expert < arguments.experts; expert += kThreads)
        atomicAdd(cluster.map_shared_rank(histogram + expert, 0), histogram[expert]);
    cluster.sync();
    if (blockIdx.x > 0) return;
  } else {
    __syncthreads();
  }
  for (int expert = threadIdx.x; expert < arguments.experts; expert += kThreads)
    arguments.counts[expert] = histogram[expert];
}

}  // namespace lplb::balance
