// Numbers the picks of each split expert, and later writes their slots. This runs on the warps of
// the dispatch kernel that do not plan.
//
// A pick's "ordinal" is the number of this rank's earlier picks of the same expert, and Assigner
// maps it to a slot. An atomic counter would number the picks differently in each run. So this
// ranks them as a stable counting sort does, with histograms and prefix sums. Each warp has one
// contiguous chunk of the picks, and
//
//     ordinal = the expert's picks in earlier blocks              sum(), across the cluster
//             + those in this block's earlier chunks              sum(), across the warps
//             + those earlier in this chunk                       count(), with a warp match
//
// A chunk may be too long for registers or shared memory. So until the quotas are known, the last
// term waits in the output array, in the place of the pick's slot.
//
// Invariant: a block writes only its own shared memory. Other blocks read its histogram only
// between the kernel's two cluster barriers. The first is in sum(), and dispatch_kernel.cuh has the
// second.
#pragma once

#include "lplb/balance/assigner.h"
#include "lplb/balance/block_planner.cuh"
#include "lplb/common/cluster.cuh"
#include "lplb/common/launch.cuh"

namespace lplb::balance {

constexpr int kDispatchThreads = 1024, kRoutingThreads = kDispatchThreads - kPlanningThreads;
constexpr int kRoutingBarrier = kPlanningBarrier + 1;
// The warps of a block that are not in PlanningTeam.
using RoutingTeam = PartOfBlock<kPlanningThreads, kRoutingThreads, kRoutingBarrier>;

// How a block shares out the sum of the ranks' counts. A job is one expert and a range of rows.
struct SumJobs {
  int rows_per_job, count;
  Divisor experts;
};

// The dispatch kernel's arguments, with what its launcher has chosen.
struct DispatchParams : DispatchArguments {
  SumJobs sum_jobs;
  int routing_warps;   // of a block that get a chunk; each needs a counter for every split
  int64_t chunk_size;  // in picks, a multiple of 32
};

// RoutingTeam calls the functions in the order in which they are listed.
class Ordinals {
 public:
  // The picks that one thread has in registers. They lie 32 apart in its warp's chunk.
  struct LoadedPicks {
    static constexpr int kSize = 6;
    int splits[kSize];  // -1 for a pick that has its slot already, or is past the end
    uint32_t ordinals[kSize];
  };

  LPLB_HOST_DEVICE Ordinals(Arena& shared, const DispatchParams& params)
      : params_(params),
        max_splits_(params.setup.shape.max_splits()),
        block_counts_(shared.take<uint32_t>(max_splits_)),
        warp_counts_(shared.take<uint32_t>(params.routing_warps * max_splits_)) {}

  // A routing warp with no chunk calls only sum(), since its instructions would delay the planning
  // warps.
  __device__ __forceinline__ bool has_chunk() const {
    return unsigned(warp_id() - kPlanningThreads / kWarpSize) < unsigned(params_.routing_warps);
  }

  // Makes this warp's histogram of splits. It writes the final slot of each pick that is not of a
  // split, and kPending minus the ordinal within the chunk for the others.
  template <class Id>
  __device__ __forceinline__ void count(const Copies& copies, const Id* ids, int64_t valid,
                                        int splits) const {
    uint32_t* const counts = counts_of(warp());
#pragma unroll 1
    for (int split = lane_id(); split < splits; split += kWarpSize) counts[split] = 0;
    __syncwarp();
    const int64_t end = chunk_end();
    const auto id_at = [&](int64_t at) -> Id { return at < min(end, valid) ? ids[at] : -1; };
    Id next_id = id_at(chunk_begin() + lane_id());
#pragma unroll 1
    for (int64_t at = chunk_begin() + lane_id(); at - lane_id() < end; at += kWarpSize) {
      const Expert expert = copies.look_up(next_id, params_.shared_experts);
      next_id = id_at(at + kWarpSize);  // This load overlaps the rest of the round.
      const int split = expert.split();
      const uint32_t in_earlier_rounds = split >= 0 ? counts[split] : 0;
      const uint32_t same_split = __match_any_sync(kFullWarp, split);
      const int ordinal = in_earlier_rounds + __popc(same_split & ((1u << lane_id()) - 1));
      __syncwarp();  // All lanes have read the counter, which the split's highest lane now writes.
      if (split >= 0 && same_split >> lane_id() == 1) counts[split] = ordinal + 1;
      __syncwarp();  // The next round sees it.
      if (at < end) output<Id>()[at] = split >= 0 ? kPending - ordinal : expert.slot();
    }
  }

  // An exclusive prefix sum over all chunks of the cluster. Afterwards, a warp's counters hold each
  // split's picks before its chunk.
  __device__ __forceinline__ void sum(int splits) const {
    const RoutingTeam team;
    team.sync();  // The warps' histograms are complete.
    if (gridDim.x > 1)
      team.each_from_the_end(splits, [&](int split) {
        block_counts_[split] = scan_warps(split, 0, /*writes=*/false);
      });
    // The first cluster barrier: the blocks' histograms are complete.
    Cluster::arrive();
    Cluster::wait();
    team.each_from_the_end(splits, [&](int split) {
      uint32_t in_earlier_blocks = 0;
      if (blockIdx.x > 0) {
#pragma unroll
        for (int block = 0; block < kMaxClusterBlocks - 1; ++block)
          if (block < blockIdx.x)
            in_earlier_blocks += *Cluster::in_block(block, block_counts_ + split);
      }
      scan_warps(split, in_earlier_blocks, /*writes=*/true);
    });
    team.sync();  // Each warp may read its prefix sums.
  }

  // Reads this thread's picks from `offset` on in the chunk, and completes their ordinals. This
  // needs no quotas, so the first call can overlap the planning.
  template <class Id>
  __device__ __forceinline__ LoadedPicks load(const Copies& copies, const Id* ids,
                                              int64_t offset) const {
    const int64_t at = chunk_begin() + offset + lane_id();
    const int left = min(chunk_end() - at, int64_t(kWarpSize * LoadedPicks::kSize));
    int pending[LoadedPicks::kSize], experts[LoadedPicks::kSize];
    each_loaded([&](int k) {
      pending[k] = kWarpSize * k < left ? output<Id>()[at + kWarpSize * k] : 0;
      experts[k] = kWarpSize * k < left ? ids[at + kWarpSize * k] : 0;
    });
    LoadedPicks picks;
    const uint32_t* const counts = counts_of(warp());
    each_loaded([&](int k) {
      const int split = pending[k] <= kPending ? copies.experts[experts[k]].split() : -1;
      picks.splits[k] = split;
      picks.ordinals[k] = split < 0 ? 0 : counts[split] + (kPending - pending[k]);
    });
    return picks;
  }

  // Writes the slots of the chunk's pending picks, after Assigner::find_share() and a barrier.
  // `picks` is the result of load() for offset 0.
  template <class Id>
  __device__ __forceinline__ void assign(const Copies& copies, const Assigner& assigner,
                                         const Id* ids, LoadedPicks picks) const {
#pragma unroll 1
    for (int64_t offset = 0;;) {
      Id* const slots = output<Id>() + chunk_begin() + offset + lane_id();
      each_loaded([&](int k) {
        if (picks.splits[k] >= 0)
          slots[kWarpSize * k] = assigner.slot_of(picks.splits[k], picks.ordinals[k]);
      });
      offset += kWarpSize * LoadedPicks::kSize;
      if (offset >= params_.chunk_size) return;
      picks = load(copies, ids, offset);
    }
  }

 private:
  // A final slot is at least -1, so this value and all below it can encode ordinals.
  static constexpr int kPending = -2;

  __device__ __forceinline__ static int warp() {
    return unsigned(RoutingTeam::member()) / kWarpSize;
  }
  __device__ __forceinline__ int64_t chunk_begin() const {
    return (blockIdx.x * params_.routing_warps + warp()) * params_.chunk_size;
  }
  __device__ __forceinline__ int64_t chunk_end() const {
    return min(chunk_begin() + params_.chunk_size, params_.picks.size());
  }
  __device__ __forceinline__ uint32_t* counts_of(int warp) const {
    return warp_counts_ + warp * max_splits_;
  }
  template <class Id>
  __device__ __forceinline__ Id* output() const {
    return static_cast<Id*>(params_.slots);
  }

  // Visits the indices of LoadedPicks. A short chunk jumps over the code for the later ones, which
  // would take time just to fetch.
  template <class Visit>
  __device__ __forceinline__ void each_loaded(Visit visit) const {
    constexpr int kInShortChunk = 2;
#pragma unroll
    for (int k = 0; k < kInShortChunk; ++k) visit(k);
    if (params_.chunk_size <= kWarpSize * kInShortChunk) return;
#pragma unroll
    for (int k = kInShortChunk; k < LoadedPicks::kSize; ++k) visit(k);
  }

  // Returns `sum` plus the warps' counts of a split. If it `writes`, it replaces each count with
  // the sum before it.
  __device__ __forceinline__ uint32_t scan_warps(int split, uint32_t sum, bool writes) const {
    constexpr int kLoadsInFlight = 8;
#pragma unroll 1
    for (int first = 0; first < params_.routing_warps; first += kLoadsInFlight) {
      uint32_t counts[kLoadsInFlight];
#pragma unroll
      for (int k = 0; k < kLoadsInFlight; ++k)
        counts[k] = first + k < params_.routing_warps ? counts_of(first + k)[split] : 0;
#pragma unroll
      for (int k = 0; k < kLoadsInFlight; ++k) {
        if (writes && first + k < params_.routing_warps) counts_of(first + k)[split] = sum;
        sum += counts[k];
      }
    }
    return sum;
  }

  const DispatchParams& params_;
  const int max_splits_;
  uint32_t* const block_counts_;  // [split]
  uint32_t* const warp_counts_;   // [warp][split]
};

}  // namespace lplb::balance
