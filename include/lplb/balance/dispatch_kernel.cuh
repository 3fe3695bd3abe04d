// Placing, planning and assigning in one launch. The blocks are one cluster, and each makes the
// same plan in its own shared memory, and writes the slots of its own stretch of the picks.
//
// Half of a block indexes the placement while the other half adds up the counts. Then the first
// warps plan, while the others do all of assigning that needs no quotas. To fill empty slots, the
// block first indexes and plans for the given placement, and then for Placer's.
// Invariant: between two barriers of the whole block, neither part reads what the other writes.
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
        earlier_(shared.take<uint32_t>(shape_.experts)),
        planner_(shared, params.setup),
        assigner_(shared, params, planner_.copies, planner_.plan.quotas, earlier_),
        ordinals_(shared, params) {}

  __device__ __forceinline__ void run() const {
    const BlockTeam block;
    IndexingTeam::prepare(), PlanningTeam::prepare(), RoutingTeam::prepare();
    planner_.clear(block);
    block.each(shape_.experts,
               [&](int expert) { planner_.plan.totals[expert] = earlier_[expert] = 0; });
    __syncthreads();
    wait_for_previous_kernel();
    let_next_kernel_start();
#pragma unroll 1
    for (bool is_given = true;; is_given = false) {
      index(is_given);
      const bool is_last = !kFills || !is_given;
      if (PlanningTeam::holds_this_warp()) {
        if (is_last) read_holders_picks();
        planner_.run();
      }
      if (is_last) break;
      planner_.place_and_clear();
    }
    const Integers ids = params_.picks.ids;
    Ordinals::Batch first;
    if (PlanningTeam::holds_this_warp())
      find_shares();
    else
      ids.visit([&](auto* given) { find_ordinals(given, first); });
    __syncthreads();
    if (ordinals_.has_picks())
      ids.visit([&](auto* given) { ordinals_.assign(planner_.copies, assigner_, given, first); });
    if (writes_traffic()) {
      block.each(shape_.slots, [&](int slot) { assigner_.write_sent(counts(), slot); });
      each_from_the_end<kDispatchThreads>(shape_.slots,
                                          [&](int i) { assigner_.write_received(i); });
    }
    Cluster::wait();  // no block may end while another still reads its counts
  }

 private:
  static constexpr int kHalf = kDispatchThreads / 2;
  using IndexingTeam = PartOfBlock<0, kHalf, 3>;
  using CountingTeam = PartOfBlock<kHalf, kHalf, 4>;

  // The last block has the fewest picks.
  __device__ __forceinline__ bool writes_traffic() const {
    return params_.traffic.sent && blockIdx.x == gridDim.x - 1;
  }

  // On the kThreads before kEnd, for side jobs: small inputs leave the last warps of a team idle.
  template <int kThreads = kRoutingThreads, int kEnd = kDispatchThreads, class Visit>
  __device__ __forceinline__ static void each_from_the_end(int count, Visit visit) {
#pragma unroll 1
    for (int i = kEnd - 1 - threadIdx.x; i < count; i += kThreads) visit(i);
  }

  // These two are for after index().
  __device__ __forceinline__ Inbox inbox() const { return {params_.peers, shape_, *call_}; }
  __device__ __forceinline__ auto counts() const {
    return [this](int rank, int expert) {
      return params_.peers.own ? inbox()(rank, expert) : params_.by_rank(rank, expert);
    };
  }

  // Ends with a barrier.
  __device__ __forceinline__ void index(bool is_given) const {
    if (IndexingTeam::holds_this_warp())
      planner_.builder.find_holders(IndexingTeam(), is_given ? params_.setup.phy2log : nullptr);
    else if (is_given)
      sum_counts();
    __syncthreads();
    if (IndexingTeam::holds_this_warp())  // the two halves of Planner::prepare()
      planner_.builder.add_edges(IndexingTeam());
    else
      planner_.plan.add_unsplit(CountingTeam(), planner_.copies, planner_.builder);
    __syncthreads();
    if (!kFills || !is_given)
      if (PlanningTeam::holds_this_warp()) Cluster::arrive_with_no_news();
  }

  // Several threads share an expert's rows.
  __device__ __forceinline__ void sum_counts() const {
    const CountingTeam team;
    const unsigned experts = shape_.experts, parts = max(kHalf / experts, 1u);
    const uint32_t call = params_.peers.own ? Inbox::calls(params_.peers) : 0;
    team.each(parts * experts, [&](unsigned job) {
      ColumnSum sum{int(job % experts), int(job / experts), int(parts)};
      if (params_.peers.own)
        sum.add<8>(params_, [&](int row, auto& counts) {
          Inbox(params_.peers, shape_, call)
              .receive(row, parts, sum.expert, counts, cuda::memory_order_relaxed);
        });
      else
        sum.add(params_);
      team.add(planner_.plan.totals[sum.expert], sum.total);
      team.add(earlier_[sum.expert], sum.earlier);
    });
    if (team.member() == 0) *call_ = call;
  }

  __device__ __forceinline__ void compare_checksum_of(int row) const {
    if (!params_.peers.own) return compare_checksum(params_, row);
    uint32_t first[1], own[1];
    inbox().receive(0, 0, shape_.experts, first, cuda::memory_order_relaxed);
    inbox().receive(row, 0, shape_.experts, own, cuda::memory_order_acquire);
    compare_checksums(own[0], first[0]);
  }

  __device__ __forceinline__ void read_holders_picks() const {
    each_from_the_end<kPlanningThreads, kPlanningThreads>(
        planner_.copies.sizes->edges, [&](int at) { assigner_.read_holders_picks(counts(), at); });
  }

  __device__ __forceinline__ void find_shares() const {
    PlanningTeam().each(planner_.copies.sizes->splits, [&](int i) { assigner_.find_share(i); });
    Cluster::wait();
    Cluster::arrive_with_no_news();
  }

  template <class Id>
  __device__ __forceinline__ void find_ordinals(const Id* ids, Ordinals::Batch& first) const {
    const Copies& copies = planner_.copies;
    const Copies::Sizes sizes = *copies.sizes;
    each_from_the_end(params_.by_rank.rows, [&](int row) { compare_checksum_of(row); });
    if (writes_traffic())
      each_from_the_end(shape_.slots, [&](int i) { assigner_.read_arriving(counts(), i); });
    const bool has_picks = ordinals_.has_picks();
    if (has_picks) ordinals_.count(assigner_, ids, params_.picks.valid_size(), sizes.splits);
    ordinals_.sum(sizes.splits);
    Cluster::arrive_with_no_news();
    if (writes_traffic())
      each_from_the_end(shape_.per_rank.value(), [&](int i) { assigner_.sum_arriving(i); });
    if (writes_traffic() && params_.recording.rows)
      each_from_the_end(shape_.experts, [&](int expert) {
        params_.recording.add(expert, shape_.experts, planner_.plan.total(expert));
      });
    if (has_picks) first = ordinals_.load(copies, ids, 0);
  }

  const DispatchParams& params_;
  const Shape& shape_;
  uint32_t *const call_, *const earlier_;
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
  constexpr int kRoundsForOneBlock = 4;  // of 32 picks a warp; up to this, a cluster saves nothing
  LaidOut<DispatchParams> params{{arguments, kRoutingThreads / 32}};
  int& routing_warps = params.arguments.routing_warps;
  size_t bytes;
  while (!device.fits(bytes = params.lay_out<BlockDispatcher<kFills>>()) && routing_warps > 1)
    --routing_warps;
  const int64_t picks = arguments.picks.size(), rounds = ceil_div(picks, 32 * routing_warps);
  const int blocks = rounds <= kRoundsForOneBlock ? 1 : min<int64_t>(rounds, device.cluster_blocks);
  params.arguments.stretch = 32 * ceil_div(rounds, blocks);
  if (blocks == 1 && rounds) routing_warps = ceil_div(picks, 32 * rounds);
  return lplb::launch<dispatch_kernel<kFills>>({blocks, kDispatchThreads, bytes, blocks}, device,
                                               stream, params);
}

}  // namespace lplb::balance
