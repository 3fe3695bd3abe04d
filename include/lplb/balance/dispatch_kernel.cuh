// A slot for each pick, in one launch. The blocks are one cluster, and each makes the same plan.
// While its first warp does, the others count the splits in their stretches of the picks, so that
// every pick's ordinal is known without a race.
#pragma once

#include "lplb/balance/block_planner.cuh"
#include "lplb/balance/count_kernel.cuh"
#include "lplb/balance/router.h"

namespace lplb::balance {

struct DispatchParams {
  DispatchArguments arguments;
  int routing_warps;  // in a block, after the first warp; each needs a counter for every split
  int64_t stretch;    // the picks of one such warp, a multiple of 32
};

// Every thread calls each function, unless its comment says otherwise.
class BlockDispatcher {
 public:
  LPLB_HOST_DEVICE BlockDispatcher(Arena& shared, const DispatchParams& params)
      : params_(params),
        arguments_(params.arguments),
        planner_(shared, arguments_.shape),
        router_(shared, arguments_.shape),
        block_counts_(shared.take<uint32_t>(arguments_.shape.max_splits())),
        warp_counts_(shared.take<uint32_t>(params.routing_warps * arguments_.shape.max_splits())) {}

  __device__ __forceinline__ void run() {
    const int64_t valid = arguments_.picks.valid_size();
    planner_.begin(arguments_.tables);
    sum_counts();
    planner_.split();
    planner_.plan([&] { prepare(valid); });
    const auto cluster = cooperative_groups::this_cluster();
    if (gridDim.x > 1) cluster.sync();
    sum_earlier_warps();
    planner_.team.each(planner_.tables.header->splits, [&](int split) {
      uint32_t in_earlier_blocks = 0;
#pragma unroll
      for (int block = 0; block < kMaxClusterBlocks - 1; ++block)
        if (block < blockIdx.x)
          in_earlier_blocks += *cluster.map_shared_rank(block_counts_ + split, block);
      Route route = router_.find_route(planner_.tables, planner_.state, arguments_.rank, split);
      route.first_ordinal = in_earlier_blocks;
      router_.routes[split] = route;
    });
    // No block may end while another still reads its counts.
    if (gridDim.x > 1)
      cluster.sync();
    else
      __syncthreads();
    if (routes_picks()) arguments_.picks.ids.visit([&](auto* ids) { assign_slots(ids, valid); });
  }

 private:
  __device__ __forceinline__ bool routes_picks() const {
    return 0 < warp_id() && warp_id() <= params_.routing_warps;
  }
  __device__ __forceinline__ int64_t first_pick() const {
    return (blockIdx.x * params_.routing_warps + warp_id() - 1) * params_.stretch;
  }
  __device__ __forceinline__ uint32_t* counts_of_warp(int index) const {
    return warp_counts_ + index * arguments_.shape.max_splits();
  }

  // Several threads share an expert's rows. Begins with a barrier.
  __device__ __forceinline__ void sum_counts() const {
    const unsigned experts = arguments_.shape.experts, parts = max(blockDim.x / experts, 1);
    planner_.team.each(
        experts, [&](int expert) { planner_.state.totals[expert] = router_.earlier[expert] = 0; });
    planner_.team.each(arguments_.shape.max_splits(), [&](int split) { block_counts_[split] = 0; });
    __syncthreads();
    planner_.team.each(parts * experts, [&](unsigned job) {
      router_.add_counts(planner_.team, arguments_, planner_.state, job % experts, job / experts,
                         parts);
    });
  }

  // All warps but the first call.
  __device__ __forceinline__ void prepare(int64_t valid) const {
    const Tables& tables = planner_.tables;
    const Header header = *tables.header;
    // From the last thread down, since short inputs leave the last warps without picks.
    for (int edge = blockDim.x - 1 - threadIdx.x; edge < header.edges; edge += blockDim.x - 32)
      router_.read_own_picks(arguments_, tables, edge);
    if (!routes_picks()) return;
    uint32_t* const counts = counts_of_warp(warp_id() - 1);
    for (int split = lane_id(); split < header.splits; split += 32) counts[split] = 0;
    __syncwarp();
    const int64_t first = first_pick();
    for_each_id<4>(arguments_.picks.ids, first + lane_id(), min(first + params_.stretch, valid), 32,
                   [&](auto id) {
                     const int split = look_up(tables, id).split;
                     if (split >= 0) atomicAdd(&counts[split], 1);
                   });
    if (gridDim.x == 1) return;
    __syncwarp();
    for (int split = lane_id(); split < header.splits; split += 32)
      atomicAdd(&block_counts_[split], counts[split]);
  }

  // Leaves in each warp's counters the picks of the warps before it. From the last thread down,
  // since the first ones find the routes meanwhile.
  __device__ __forceinline__ void sum_earlier_warps() const {
    const int splits = planner_.tables.header->splits;
    for (int split = blockDim.x - 1 - threadIdx.x; split < splits; split += blockDim.x) {
      uint32_t sum = 0;
      for (int first = 0; first < params_.routing_warps; first += 8) {
        uint32_t counts[8];
#pragma unroll
        for (int k = 0; k < 8; ++k)
          counts[k] = first + k < params_.routing_warps ? counts_of_warp(first + k)[split] : 0;
#pragma unroll
        for (int k = 0; k < 8; sum += counts[k++])
          if (first + k < params_.routing_warps) counts_of_warp(first + k)[split] = sum;
      }
    }
  }

  // The routing warps call.
  template <class Id>
  __device__ __forceinline__ void assign_slots(const Id* ids, int64_t valid) const {
    const Tables& tables = planner_.tables;
    uint32_t* const counts = counts_of_warp(warp_id() - 1);
    const int64_t first = first_pick(), end = min(first + params_.stretch, arguments_.picks.size());
    const auto id_at = [&](int64_t at) -> Id { return at < min(end, valid) ? ids[at] : -1; };
    Id next_id = id_at(first + lane_id());
#pragma unroll 1
    for (int64_t at = first + lane_id(); at - lane_id() < end; at += 32) {
      const Expert expert = look_up(tables, next_id);
      next_id = id_at(at + 32);
      const bool is_split = expert.split >= 0;
      const uint32_t in_earlier_rounds = is_split ? counts[expert.split] : 0;
      const uint32_t peers = __match_any_sync(kFullWarp, expert.split);
      const uint32_t in_block = in_earlier_rounds + __popc(peers & ((1u << lane_id()) - 1));
      int slot = expert.slot;
      __syncwarp();
      if (is_split) {
        if (peers >> lane_id() == 1) counts[expert.split] = in_block + 1;
        const Route route = router_.routes[expert.split];
        slot = router_.slot_of(tables, expert.split, route, route.first_ordinal + in_block);
      }
      __syncwarp();
      if (at < end) static_cast<Id*>(arguments_.slots)[at] = slot;
    }
  }

  const DispatchParams& params_;
  const DispatchArguments& arguments_;
  const BlockPlanner planner_;
  const Router router_;
  uint32_t *const block_counts_, *const warp_counts_;
};

template <int kThreads>
__global__ __launch_bounds__(kThreads, 1) void dispatch_kernel(
    const __grid_constant__ DispatchParams params) {
  Arena shared(&shared_memory());
  BlockDispatcher dispatcher(shared, params);
  wait_for_previous_kernel();
  dispatcher.run();
}

}  // namespace lplb::balance
