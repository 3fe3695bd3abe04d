// Gives each pick of a split its ordinal, on the warps of a cluster that do not plan.
//
// Each "routing" warp has a stretch of the picks, and counts their splits in order. Sums of those
// counts over the earlier warps and blocks then complete each ordinal, without a race. Until the
// quotas are known, the result holds a pick's ordinal within its stretch in the place of its slot.
// Invariant: a block writes only its own shared memory, and others read that only between the two
// cluster barriers. Every thread of the cluster passes both, each in two halves.
#pragma once

#include "lplb/balance/assigner.h"
#include "lplb/balance/block_planner.cuh"
#include "lplb/common/cluster.cuh"
#include "lplb/common/launch.cuh"

namespace lplb::balance {

constexpr int kDispatchThreads = 1024, kRoutingThreads = kDispatchThreads - kPlanningThreads;
using RoutingTeam = PartOfBlock<kPlanningThreads, kRoutingThreads, 2>;

// How a block adds up the ranks' counts. A job is one expert, and a run of the rows.
struct CountSums {
  int rows_per_job, jobs;
  Divisor experts;
};

struct DispatchParams : DispatchArguments {
  CountSums sums;
  int routing_warps;  // in a block; each needs a counter for every split
  int64_t stretch;    // the picks of one such warp, a multiple of 32
};

// The threads of RoutingTeam call each function, in this order.
class Ordinals {
 public:
  // One thread's next picks.
  struct Batch {
    static constexpr int kSize = 6;
    int splits[kSize];  // or -1
    uint32_t ordinals[kSize];
  };

  LPLB_HOST_DEVICE Ordinals(Arena& shared, const DispatchParams& params)
      : params_(params),
        most_splits_(params.setup.shape.max_splits()),
        block_counts_(shared.take<uint32_t>(most_splits_)),
        warp_counts_(shared.take<uint32_t>(params.routing_warps * most_splits_)) {}

  // The other routing warps call only sum(). Each instruction of theirs would delay the plan.
  __device__ __forceinline__ bool has_picks() const {
    return unsigned(warp_id() - kPlanningThreads / 32) < unsigned(params_.routing_warps);
  }

  template <class Id>
  __device__ __forceinline__ void count(const Assigner& assigner, const Id* ids, int64_t valid,
                                        int splits) const {
    uint32_t* const counts = counts_of(warp());
#pragma unroll 1
    for (int split = lane_id(); split < splits; split += 32) counts[split] = 0;
    __syncwarp();
    const int64_t end = this->end();
    const auto id_at = [&](int64_t at) -> Id { return at < min(end, valid) ? ids[at] : -1; };
    Id next_id = id_at(begin() + lane_id());
#pragma unroll 1
    for (int64_t at = begin() + lane_id(); at - lane_id() < end; at += 32) {
      const Expert expert = assigner.look_up(next_id);
      next_id = id_at(at + 32);
      const int split = expert.split();
      const uint32_t in_earlier_rounds = split >= 0 ? counts[split] : 0;
      const uint32_t peers = __match_any_sync(kFullWarp, split);
      const int ordinal = in_earlier_rounds + __popc(peers & ((1u << lane_id()) - 1));
      __syncwarp();
      if (split >= 0 && peers >> lane_id() == 1) counts[split] = ordinal + 1;
      __syncwarp();
      if (at < end) results<Id>()[at] = split >= 0 ? kPending - ordinal : expert.slot();
    }
  }

  // Leaves in each warp's counters the picks before its stretch. Passes the first cluster barrier.
  __device__ __forceinline__ void sum(int splits) const {
    const RoutingTeam team;
    team.sync();
    if (gridDim.x > 1)
      team.each_from_the_end(splits,
                             [&](int split) { block_counts_[split] = scan(split, 0, false); });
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
      scan(split, in_earlier_blocks, true);
    });
    team.sync();
  }

  // The picks from `first` on in this warp's stretch.
  template <class Id>
  __device__ __forceinline__ Batch load(const Copies& copies, const Id* ids, int64_t first) const {
    const int64_t at = begin() + first + lane_id();
    const int left = min(end() - at, int64_t(32 * Batch::kSize));
    int pending[Batch::kSize], experts[Batch::kSize];
    each_in_batch([&](int k) {
      pending[k] = 32 * k < left ? results<Id>()[at + 32 * k] : 0;
      experts[k] = 32 * k < left ? ids[at + 32 * k] : 0;
    });
    Batch batch;
    const uint32_t* const counts = counts_of(warp());
    each_in_batch([&](int k) {
      const int split = batch.splits[k] =
          pending[k] <= kPending ? copies.experts[experts[k]].split() : -1;
      batch.ordinals[k] = split < 0 ? 0 : counts[split] + (kPending - pending[k]);
    });
    return batch;
  }

  // Once the assigner has its shares. `batch` is the first of the stretch.
  template <class Id>
  __device__ __forceinline__ void assign(const Copies& copies, const Assigner& assigner,
                                         const Id* ids, Batch batch) const {
#pragma unroll 1
    for (int64_t first = 0;;) {
      Id* const slots = results<Id>() + begin() + first + lane_id();
      each_in_batch([&](int k) {
        if (batch.splits[k] >= 0)
          slots[32 * k] = assigner.slot_of(batch.splits[k], batch.ordinals[k]);
      });
      first += 32 * Batch::kSize;
      if (first >= params_.stretch) return;
      batch = load(copies, ids, first);
    }
  }

 private:
  static constexpr int kPending = -2;  // less the ordinal

  __device__ __forceinline__ static int warp() { return unsigned(RoutingTeam::member()) / 32; }
  __device__ __forceinline__ int64_t begin() const {
    return (blockIdx.x * params_.routing_warps + warp()) * params_.stretch;
  }
  __device__ __forceinline__ int64_t end() const {
    return min(begin() + params_.stretch, params_.picks.size());
  }
  __device__ __forceinline__ uint32_t* counts_of(int warp) const {
    return warp_counts_ + warp * most_splits_;
  }
  template <class Id>
  __device__ __forceinline__ Id* results() const {
    return static_cast<Id*>(params_.slots);
  }

  // A short stretch skips the code for the rest of a batch, which would take time just to fetch.
  template <class Visit>
  __device__ __forceinline__ void each_in_batch(Visit visit) const {
    constexpr int kFew = 2;
#pragma unroll
    for (int k = 0; k < kFew; ++k) visit(k);
    if (params_.stretch <= 32 * kFew) return;
#pragma unroll
    for (int k = kFew; k < Batch::kSize; ++k) visit(k);
  }

  // Adds the warps' counts of a split to `sum`. If it `writes`, each becomes the sum before it.
  __device__ __forceinline__ uint32_t scan(int split, uint32_t sum, bool writes) const {
    constexpr int kInFlight = 8;
#pragma unroll 1
    for (int first = 0; first < params_.routing_warps; first += kInFlight) {
      uint32_t counts[kInFlight];
#pragma unroll
      for (int k = 0; k < kInFlight; ++k)
        counts[k] = first + k < params_.routing_warps ? counts_of(first + k)[split] : 0;
#pragma unroll
      for (int k = 0; k < kInFlight; sum += counts[k++])
        if (writes && first + k < params_.routing_warps) counts_of(first + k)[split] = sum;
    }
    return sum;
  }

  const DispatchParams& params_;
  const int most_splits_;
  uint32_t *const block_counts_, *const warp_counts_;
};

}  // namespace lplb::balance
