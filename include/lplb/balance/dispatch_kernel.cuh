// Planning and assigning in one launch. The blocks are one cluster, and each makes the same plan.
//
// Half of a block indexes the placement while the other half adds up the counts. Then the first
// warps plan, while the others do all of assigning that needs no quotas.
// Invariant: between two barriers of the whole block, neither part reads what the other writes.
#pragma once

#include "lplb/balance/ordinals.cuh"
#include "lplb/balance/totals.h"
#include "lplb/common/launch.cuh"

namespace lplb::balance {

class BlockDispatcher {
 public:
  LPLB_HOST_DEVICE BlockDispatcher(Arena& shared, const DispatchParams& params)
      : params_(params),
        shape_(params.setup.shape),
        earlier_(shared.take<uint32_t>(shape_.experts)),
        planner_(shared, params.setup),
        assigner_(shared, params, planner_.copies, planner_.plan.quotas, earlier_),
        ordinals_(shared, params) {}

  __device__ __forceinline__ void run() const {
    const BlockTeam block;
    planner_.clear(block);
    block.each(shape_.experts,
               [&](int expert) { planner_.plan.totals[expert] = earlier_[expert] = 0; });
    __syncthreads();
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (IndexingTeam::holds_this_warp())
      planner_.builder.find_holders(IndexingTeam(), params_.setup.phy2log);
    else
      sum_counts();
    __syncthreads();
    if (IndexingTeam::holds_this_warp())  // the two halves of Planner::prepare()
      planner_.builder.add_edges(IndexingTeam());
    else
      planner_.plan.add_unsplit(CountingTeam(), planner_.copies, planner_.builder);
    __syncthreads();
    if (PlanningTeam::holds_this_warp())
      plan();
    else
      params_.picks.ids.visit([&](auto* ids) { route(ids); });
    if (writes_traffic()) {
      block.each(shape_.slots, [&](int slot) { assigner_.write_sent(slot); });
      each_from_the_end<kDispatchThreads>(shape_.slots,
                                          [&](int i) { assigner_.write_received(i); });
    }
    ClusterBarrier::wait();  // no block may end while another still reads its counts
  }

 private:
  static constexpr int kHalf = kDispatchThreads / 2;
  using IndexingTeam = PartOfBlock<0, kHalf, 3>;
  using CountingTeam = PartOfBlock<kHalf, kHalf, 6>;
  using HoldersRead = PartOfBlock<0, kDispatchThreads, 4>;
  using SharesFound = PartOfBlock<0, kDispatchThreads, 5>;

  // The last block has the fewest picks.
  __device__ __forceinline__ bool writes_traffic() const {
    return params_.traffic.sent && blockIdx.x == gridDim.x - 1;
  }

  // On the last kThreads, for side jobs: short inputs leave the last warps without picks.
  template <int kThreads = kRoutingThreads, class Visit>
  __device__ __forceinline__ static void each_from_the_end(int count, Visit visit) {
#pragma unroll 1
    for (int i = kDispatchThreads - 1 - threadIdx.x; i < count; i += kThreads) visit(i);
  }

  // Several threads share an expert's rows.
  __device__ __forceinline__ void sum_counts() const {
    const unsigned experts = shape_.experts, parts = max(kHalf / experts, 1);
#pragma unroll 1
    for (unsigned job = threadIdx.x - kHalf; job < parts * experts; job += kHalf)
      add_counts(Atomics(), params_, job % experts, job / experts, parts, planner_.plan.totals,
                 earlier_);
  }

  __device__ __forceinline__ void plan() const {
    const PlanningTeam team;
    ClusterBarrier::arrive_with_no_news();
    planner_.run();
    HoldersRead().sync();
    team.each(planner_.copies.sizes->splits, [&](int split) { assigner_.find_share(split); });
    ClusterBarrier::wait();
    ClusterBarrier::arrive_with_no_news();
    SharesFound().sync();
  }

  template <class Id>
  __device__ __forceinline__ void route(const Id* ids) const {
    const int splits = planner_.copies.sizes->splits;
    each_from_the_end(planner_.copies.sizes->edges,
                      [&](int at) { assigner_.read_holders_picks(at); });
    HoldersRead().arrive();
    each_from_the_end(params_.by_rank.rows, [&](int row) { check_signature(params_, row); });
    if (writes_traffic())
      each_from_the_end(shape_.per_rank.value(), [&](int place) { assigner_.sum_arriving(place); });
    const bool has_picks = ordinals_.has_picks();
    if (has_picks) ordinals_.count(assigner_, ids, params_.picks.valid_size(), splits);
    ordinals_.sum(splits);
    ClusterBarrier::arrive_with_no_news();
    Ordinals::Batch first;
    if (has_picks) first = ordinals_.load(planner_.copies, ids, 0);
    SharesFound().sync();
    if (has_picks) ordinals_.assign(planner_.copies, assigner_, ids, first);
  }

  const DispatchParams& params_;
  const Shape& shape_;
  uint32_t* const earlier_;
  const BlockPlanner planner_;
  const Assigner assigner_;
  const Ordinals ordinals_;
};

template <class Dispatcher>
__global__ __launch_bounds__(kDispatchThreads, 1) void dispatch_kernel(
    const __grid_constant__ LaidOut<DispatchParams> params) {
  params.arrays<Dispatcher>().run();
}

}  // namespace lplb::balance
