// Planning and assigning in one launch. The blocks are one cluster, and each makes the same plan.
//
// Half of a block indexes the placement while the other half adds up the counts. While the first
// warp plans, the "routing" warps count the splits in their stretches of the picks. Sums of those
// counts, over the warps and then the blocks, give every pick its ordinal without a race.
// Invariant: a block writes only its own shared memory, and others read that only between the two
// cluster barriers.
#pragma once

#include "lplb/balance/assigner.h"
#include "lplb/balance/block_planner.cuh"
#include "lplb/balance/count_kernel.cuh"
#include "lplb/balance/totals.h"

namespace lplb::balance {

struct DispatchParams : DispatchArguments {
  int routing_warps;  // in a block, after the first warp; each needs a counter for every split
  int64_t stretch;    // the picks of one such warp, a multiple of 32
};

// Every thread calls each function, unless its comment says otherwise.
template <int kThreads>
class BlockDispatcher {
 public:
  LPLB_HOST_DEVICE BlockDispatcher(Arena& shared, const DispatchParams& params)
      : params_(params),
        shape_(params.setup.shape),
        earlier_(shared.take<uint32_t>(shape_.experts)),
        planner_(shared, params.setup),
        assigner_(shared, params, planner_.copies, planner_.plan.quotas, earlier_),
        block_counts_(shared.take<uint32_t>(shape_.max_splits())),
        warp_counts_(shared.take<uint32_t>(params.routing_warps * shape_.max_splits())) {}

  __device__ __forceinline__ void run() const {
    const BlockTeam& team = planner_.team;
    planner_.clear();
    team.each(shape_.experts,
              [&](int expert) { planner_.plan.totals[expert] = earlier_[expert] = 0; });
    __syncthreads();
    wait_for_previous_kernel();
    let_next_kernel_start();
    const int64_t valid = params_.picks.valid_size();
    if (warp_id() < kHalf / 32)
      planner_.builder.build(LeadingTeam<kHalf>(), params_.setup.phy2log);
    else
      sum_counts();
    __syncthreads();
    team.each(shape_.max_splits(), [&](int split) { block_counts_[split] = 0; });
    planner_.run([&] { prepare(valid); });

    const auto cluster = cooperative_groups::this_cluster();
    if (gridDim.x > 1) cluster.sync();
    sum_earlier_warps();
    team.each(planner_.copies.sizes->splits, [&](int split) {
      uint32_t in_earlier_blocks = 0;
#pragma unroll
      for (int block = 0; block < kMaxClusterBlocks - 1; ++block)
        if (block < blockIdx.x)
          in_earlier_blocks += *cluster.map_shared_rank(block_counts_ + split, block);
      assigner_.find_share(split, in_earlier_blocks);
    });
    // No block may end while another still reads its counts.
    if (gridDim.x > 1)
      cluster.sync();
    else
      __syncthreads();
    if (routes_picks()) params_.picks.ids.visit([&](auto* ids) { assign_slots(ids, valid); });
    if (writes_traffic()) write_traffic();
  }

 private:
  static constexpr int kHalf = kThreads / 2;

  __device__ __forceinline__ bool routes_picks() const {
    return 0 < warp_id() && warp_id() <= params_.routing_warps;
  }
  // The last block has the fewest picks.
  __device__ __forceinline__ bool writes_traffic() const {
    return params_.traffic.sent && blockIdx.x == gridDim.x - 1;
  }
  __device__ __forceinline__ int64_t first_pick() const {
    return (blockIdx.x * params_.routing_warps + warp_id() - 1) * params_.stretch;
  }
  __device__ __forceinline__ uint32_t* counts_of_warp(int index) const {
    return warp_counts_ + index * shape_.max_splits();
  }

  // For side jobs, since short inputs leave the last warps without picks. The first warp gets none.
  template <class Visit>
  __device__ __forceinline__ static void each_from_the_end(int count, Visit visit) {
    if (threadIdx.x < 32) return;
#pragma unroll 1
    for (int i = kThreads - 1 - threadIdx.x; i < count; i += kThreads - 32) visit(i);
  }

  // The second half calls. Several threads share an expert's rows.
  __device__ __forceinline__ void sum_counts() const {
    const unsigned experts = shape_.experts, parts = max(kHalf / experts, 1);
#pragma unroll 1
    for (unsigned job = threadIdx.x - kHalf; job < parts * experts; job += kHalf)
      add_counts(planner_.team, params_, job % experts, job / experts, parts, planner_.plan.totals,
                 earlier_);
  }

  // All warps but the first call.
  __device__ __forceinline__ void prepare(int64_t valid) const {
    const Copies::Sizes sizes = *planner_.copies.sizes;
    each_from_the_end(params_.by_rank.rows, [&](int row) { check_signature(params_, row); });
    each_from_the_end(sizes.edges, [&](int at) { assigner_.read_holders_picks(at); });
    if (writes_traffic())
      each_from_the_end(shape_.per_rank.value(), [&](int place) { assigner_.sum_arriving(place); });
    if (!routes_picks()) return;
    uint32_t* const counts = counts_of_warp(warp_id() - 1);
#pragma unroll 1
    for (int split = lane_id(); split < sizes.splits; split += 32) counts[split] = 0;
    __syncwarp();
    const int64_t first = first_pick();
    for_each_id<4>(params_.picks.ids, first + lane_id(), min(first + params_.stretch, valid), 32,
                   [&](auto id) {
                     const int split = assigner_.look_up(id).split();
                     if (split >= 0) atomicAdd(&counts[split], 1);
                   });
    if (gridDim.x == 1) return;
    __syncwarp();
#pragma unroll 1
    for (int split = lane_id(); split < sizes.splits; split += 32)
      atomicAdd(&block_counts_[split], counts[split]);
  }

  // Leaves in each warp's counters the picks of the warps before it.
  __device__ __forceinline__ void sum_earlier_warps() const {
    each_from_the_end(planner_.copies.sizes->splits, [&](int split) {
      uint32_t sum = 0;
#pragma unroll 1
      for (int first = 0; first < params_.routing_warps; first += 8) {
        uint32_t counts[8];
#pragma unroll
        for (int k = 0; k < 8; ++k)
          counts[k] = first + k < params_.routing_warps ? counts_of_warp(first + k)[split] : 0;
#pragma unroll
        for (int k = 0; k < 8; sum += counts[k++])
          if (first + k < params_.routing_warps) counts_of_warp(first + k)[split] = sum;
      }
    });
  }

  // The routing warps call.
  template <class Id>
  __device__ __forceinline__ void assign_slots(const Id* ids, int64_t valid) const {
    uint32_t* const counts = counts_of_warp(warp_id() - 1);
    const int64_t first = first_pick(), end = min(first + params_.stretch, params_.picks.size());
    const auto id_at = [&](int64_t at) -> Id { return at < min(end, valid) ? ids[at] : -1; };
    Id next_id = id_at(first + lane_id());
#pragma unroll 1
    for (int64_t at = first + lane_id(); at - lane_id() < end; at += 32) {
      const Expert expert = assigner_.look_up(next_id);
      next_id = id_at(at + 32);
      const int split = expert.split();
      const uint32_t in_earlier_rounds = split >= 0 ? counts[split] : 0;
      const uint32_t peers = __match_any_sync(kFullWarp, split);
      const uint32_t in_block = in_earlier_rounds + __popc(peers & ((1u << lane_id()) - 1));
      int slot = expert.slot();
      __syncwarp();
      if (split >= 0) {
        if (peers >> lane_id() == 1) counts[split] = in_block + 1;
        const Share share = assigner_.shares[split];
        slot = assigner_.slot_of(split, share, share.first_ordinal + in_block);
      }
      __syncwarp();
      if (at < end) static_cast<Id*>(params_.slots)[at] = slot;
    }
  }

  __device__ __forceinline__ void write_traffic() const {
    const int slots = round_up(shape_.slots, 32);  // so that a warp has one kind of job
    each_from_the_end(slots + shape_.slots, [&](int job) {
      if (job >= slots)
        assigner_.write_received(job - slots);
      else if (job < shape_.slots)
        assigner_.write_sent(job);
    });
  }

  const DispatchParams& params_;
  const Shape& shape_;
  uint32_t* const earlier_;
  const BlockPlanner planner_;
  const Assigner assigner_;
  uint32_t *const block_counts_, *const warp_counts_;
};

template <int kThreads>
__global__ __launch_bounds__(kThreads, 1) void dispatch_kernel(
    const __grid_constant__ LaidOut<DispatchParams> params) {
  params.arrays<BlockDispatcher<kThreads>>().run();
}

}  // namespace lplb::balance
