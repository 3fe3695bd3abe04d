// The kernel that turns ids and all ranks' counts into slots: it places, plans and assigns.
//
// The grid is one cluster. Each block makes the same plan in its own shared memory, so no block
// waits for another's plan, and writes the slots of its own part of the picks. The warps are
// specialized, so that all work that needs no quotas overlaps the planning:
//
//     PlanningTeam (8 warps)             RoutingTeam (24 warps)
//     ------------- sum the counts, and load or build the index -------------
//     ---- with kFills: plan, fill the empty slots, build the index again ---
//     plan (block_planner.cuh)           number the picks (ordinals.cuh)
//     ------------- find this rank's share of each quota (assigner.h) -------
//                                        write the slots
//     ------------- the last block: write the all-to-all's sizes ------------
//
// Invariant: between two barriers of the whole block, neither team reads what the other writes.
//
// There are two cluster barriers. After the first, each block's histogram of picks is complete.
// After the second, no block reads another's histogram, so the blocks may exit. Every thread must
// pass both. Each is split into an arrive and a wait, so RoutingTeam never waits there for the
// plan.
//
// All scratch is in shared memory, which the launcher lays out.
#pragma once

#include "lplb/balance/inbox.cuh"
#include "lplb/balance/ordinals.cuh"
#include "lplb/balance/totals.h"
#include "lplb/common/launch.cuh"

namespace lplb::balance {

template <bool kFills>
class BlockDispatcher {
 public:
  LPLB_HOST_DEVICE BlockDispatcher(Arena& shared, const DispatchParams& params)
      : params_(params),
        shape_(params.setup.shape),
        call_(shared.take<uint32_t>(1)),
        on_lower_ranks_(shared.take<uint32_t>(shape_.experts)),
        planner_(shared, params.setup),
        assigner_(shared, params, planner_.copies, planner_.plan.quotas, on_lower_ranks_),
        ordinals_(shared, params) {}

  __device__ __forceinline__ void run() const {
    // Clear shared memory while the previous kernel may still run.
    const BlockTeam block;
    PlanningTeam::prepare();
    RoutingTeam::prepare();
    planner_.plan.clear(block, shape_);
    block.each(shape_.experts,
               [&](int expert) { planner_.plan.totals[expert] = on_lower_ranks_[expert] = 0; });
    __syncthreads();  // The sums are cleared before anything is added to them.
    wait_for_previous_kernel();
    let_next_kernel_start();

    // Plan for the given placement, and with kFills again for the filled one. This is a loop so
    // that the planner's code is there only once. RoutingTeam does not wait for the last plan.
    const bool has_index = planner_.load_index([&] { sum_counts(); });
#pragma unroll 1
    for (bool is_first = true;; is_first = false) {
      planner_.prepare(is_first && has_index, is_first ? params_.setup.phy2log : nullptr);
      const bool is_last = !kFills || !is_first;
      if (PlanningTeam::holds_this_warp()) {
        if (is_last) Cluster::arrive_with_no_news();  // at the first cluster barrier
        planner_.run();
      }
      if (is_last) break;
      planner_.place();
    }

    // Number the picks.
    const Integers ids = params_.picks.ids;
    Ordinals::LoadedPicks first_picks;
    if (PlanningTeam::holds_this_warp()) {
      Cluster::wait();                 // at the first cluster barrier
      Cluster::arrive_with_no_news();  // at the second
    } else {
      ids.visit([&](auto* typed_ids) { prepare_assignment(typed_ids, first_picks); });
    }
    __syncthreads();  // The teams join: the quotas and the holders' own picks are known.

    // Assign.
    block.each(planner_.copies.sizes->splits, [&](int split) { assigner_.find_share(split); });
    __syncthreads();  // Any thread may read any split's share.
    if (ordinals_.has_chunk())
      ids.visit([&](auto* typed_ids) {
        ordinals_.assign(planner_.copies, assigner_, typed_ids, first_picks);
      });
    if (writes_traffic()) {
      block.each(shape_.slots, [&](int slot) { assigner_.write_sent(counts(), slot); });
      block.each_from_the_end(shape_.slots, [&](int i) { assigner_.write_received(i); });
    }
    Cluster::wait();  // at the second cluster barrier
  }

 private:
  // This job goes to the last block, since that has the fewest picks.
  __device__ __forceinline__ bool writes_traffic() const {
    return params_.traffic.sent && blockIdx.x == gridDim.x - 1;
  }

  // These two may be used after sum_counts() and a barrier. counts() returns a function from a rank
  // and an expert to their count.
  __device__ __forceinline__ Inbox inbox() const { return {params_.peers, shape_, *call_}; }
  __device__ __forceinline__ auto counts() const {
    return [this](int rank, int expert) {
      return params_.peers.own ? inbox()(rank, expert) : params_.by_rank(rank, expert);
    };
  }

  // Fills plan.totals and `on_lower_ranks_`. With peers, this waits for their counts to arrive.
  __device__ __forceinline__ void sum_counts() const {
    const BlockTeam team;
    const SumJobs& jobs = params_.sum_jobs;
    const uint32_t call = params_.peers.own ? Inbox::calls(params_.peers) : 0;
    team.each(jobs.count, [&](int job) {
      const int range = jobs.experts.floor(job), first_row = range * jobs.rows_per_job;
      ColumnSum sum{.expert = job - range * shape_.experts,
                    .row = first_row,
                    .end = min(first_row + jobs.rows_per_job, params_.by_rank.rows)};
      if (__builtin_expect(params_.peers.own != nullptr, 0))
        sum.add(params_, [&](int row, int rows_left, auto& counts) {
          Inbox(params_.peers, shape_, call)
              .receive(row, rows_left, sum.expert, counts, cuda::memory_order_relaxed);
        });
      else
        sum.add(params_);
      team.add(planner_.plan.totals[sum.expert], sum.total);
      team.add(on_lower_ranks_[sum.expert], sum.on_lower_ranks);
    });
    if (team.is_first()) *call_ = call;
  }

  // Compares a row's checksum with that of row 0. With peers, the checksum is also the word whose
  // acquire keeps the inboxes' invariant (inbox.cuh).
  __device__ __forceinline__ void compare_checksum_of(int row) const {
    if (!params_.peers.own) return compare_checksum(params_, row);
    uint32_t of_first[1], of_row[1];
    inbox().receive(0, 1, shape_.experts, of_first, cuda::memory_order_relaxed);
    inbox().receive(row, 1, shape_.experts, of_row, cuda::memory_order_acquire);
    compare_checksums(of_row[0], of_first[0]);
  }

  // RoutingTeam's work while the plan is made. The small jobs go to its last warps, which have no
  // picks if the batch is small.
  template <class Id>
  __device__ __forceinline__ void prepare_assignment(const Id* ids,
                                                     Ordinals::LoadedPicks& first_picks) const {
    const Copies& copies = planner_.copies;
    const int splits = copies.sizes->splits, edges = copies.sizes->edges;
    const RoutingTeam team;

    // Read what Assigner needs of the counts.
    team.each_from_the_end(params_.by_rank.rows, [&](int row) { compare_checksum_of(row); });
    team.each_from_the_end(edges, [&](int at) { assigner_.read_holders_picks(counts(), at); });
    if (writes_traffic())
      team.each_from_the_end(shape_.slots, [&](int i) { assigner_.read_arriving(counts(), i); });

    // Find the ordinals. The barriers in sum() also separate read_arriving() from sum_arriving().
    const bool has_chunk = ordinals_.has_chunk();
    if (has_chunk) ordinals_.count(copies, ids, params_.picks.valid_size(), splits);
    ordinals_.sum(splits);
    Cluster::arrive_with_no_news();  // at the second cluster barrier

    if (writes_traffic())
      team.each_from_the_end(shape_.per_rank.value(), [&](int i) { assigner_.sum_arriving(i); });
    if (writes_traffic() && params_.recording.rows)
      team.each_from_the_end(shape_.experts, [&](int expert) {
        params_.recording.add(expert, shape_.experts, planner_.plan.total(expert));
      });
    if (has_chunk) first_picks = ordinals_.load(copies, ids, 0);
  }

  const DispatchParams& params_;
  const Shape& shape_;
  uint32_t* const call_;            // the number of this exchange with peers
  uint32_t* const on_lower_ranks_;  // [expert]: its picks on the ranks below this one
  const BlockPlanner<kFills> planner_;
  const Assigner assigner_;
  const Ordinals ordinals_;
};

template <bool kFills>
__global__ __launch_bounds__(kDispatchThreads, 1) void dispatch_kernel(
    const __grid_constant__ LaidOut<DispatchParams> params) {
  params.arrays<BlockDispatcher<kFills>>().run();
}

template <bool kFills>
cudaError_t launch_dispatch(const DispatchArguments& arguments, const Device& device,
                            cudaStream_t stream) {
  // Divide the rows of counts into as many ranges as give each thread at most one job.
  const int experts = arguments.setup.shape.experts, rows = max(arguments.by_rank.rows, 1);
  const int ranges =
      min(max(kDispatchThreads / experts, 1), ceil_div(rows, ColumnSum::kRowsAtOnce));
  const SumJobs sum_jobs{.rows_per_job = ceil_div(rows, ranges),
                         .count = ranges * experts,
                         .experts = Divisor(experts)};

  // Use as many routing warps as shared memory has counters for.
  LaidOut<DispatchParams> params{
      {arguments, sum_jobs, /*routing_warps=*/kRoutingThreads / kWarpSize}};
  int& routing_warps = params.arguments.routing_warps;
  size_t bytes = params.lay_out<BlockDispatcher<kFills>>();
  while (!device.fits(bytes) && routing_warps > 1) {
    --routing_warps;
    bytes = params.lay_out<BlockDispatcher<kFills>>();
  }

  // Share out the picks. In one round, each routing warp of a block takes one for each lane.
  constexpr int kMaxRoundsForOneBlock = 4;  // up to this, a cluster saves no time
  const int64_t picks = arguments.picks.size(), rounds = ceil_div(picks, kWarpSize * routing_warps);
  const int blocks =
      rounds <= kMaxRoundsForOneBlock ? 1 : min<int64_t>(rounds, device.cluster_blocks);
  params.arguments.chunk_size = kWarpSize * ceil_div(rounds, blocks);
  // Use no warp whose chunk would be empty.
  if (blocks == 1 && rounds) routing_warps = ceil_div(picks, kWarpSize * rounds);
  return lplb::launch<dispatch_kernel<kFills>>({.blocks = blocks,
                                                .threads = kDispatchThreads,
                                                .shared_bytes = bytes,
                                                .cluster_blocks = blocks},
                                               device, stream, params);
}

}  // namespace lplb::balance
