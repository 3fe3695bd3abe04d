// Placing, planning and assigning in one launch. The blocks are one cluster, and each makes the
// same plan in its own shared memory, and writes the slots of its own stretch of the picks.
//
// A block adds up the counts while the index arrives. Then the first warps plan, while the others
// do all of assigning that needs no quotas. To fill empty slots, the block first plans for the
// given placement, and then indexes and plans for Placer's.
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
    PlanningTeam::prepare(), RoutingTeam::prepare();
    planner_.plan.clear(block, shape_);
    block.each(shape_.experts,
               [&](int expert) { planner_.plan.totals[expert] = earlier_[expert] = 0; });
    __syncthreads();
    wait_for_previous_kernel();
    let_next_kernel_start();
    const bool has_index = planner_.load_index([&] { sum_counts(); });
#pragma unroll 1
    for (bool is_given = true;; is_given = false) {
      planner_.prepare(is_given && has_index, is_given ? params_.setup.phy2log : nullptr);
      const bool is_last = !kFills || !is_given;
      if (PlanningTeam::holds_this_warp()) {
        if (is_last) Cluster::arrive_with_no_news();
        planner_.run();
      }
      if (is_last) break;
      planner_.place();
    }
    const Integers ids = params_.picks.ids;
    Ordinals::Batch first;
    if (PlanningTeam::holds_this_warp()) {  // they too must pass the cluster barriers of Ordinals
      Cluster::wait();
      Cluster::arrive_with_no_news();
    } else {
      ids.visit([&](auto* given) { find_ordinals(given, first); });
    }
    __syncthreads();
    block.each(planner_.copies.sizes->splits, [&](int split) { assigner_.find_share(split); });
    __syncthreads();
    if (ordinals_.has_picks())
      ids.visit([&](auto* given) { ordinals_.assign(planner_.copies, assigner_, given, first); });
    if (writes_traffic()) {
      block.each(shape_.slots, [&](int slot) { assigner_.write_sent(counts(), slot); });
      ReversedBlockTeam().each(shape_.slots, [&](int i) { assigner_.write_received(i); });
    }
    Cluster::wait();  // no block may end while another still reads its counts
  }

 private:
  // The last block has the fewest picks.
  __device__ __forceinline__ bool writes_traffic() const {
    return params_.traffic.sent && blockIdx.x == gridDim.x - 1;
  }

  // These two are for after sum_counts() and a barrier.
  __device__ __forceinline__ Inbox inbox() const { return {params_.peers, shape_, *call_}; }
  __device__ __forceinline__ auto counts() const {
    return [this](int rank, int expert) {
      return params_.peers.own ? inbox()(rank, expert) : params_.by_rank(rank, expert);
    };
  }

  __device__ __forceinline__ void sum_counts() const {
    const BlockTeam team;
    const uint32_t call = params_.peers.own ? Inbox::calls(params_.peers) : 0;
    team.each(params_.sums.jobs, [&](int job) {
      const int run = params_.sums.experts.floor(job), first_row = run * params_.sums.rows_per_job;
      ColumnSum sum{job - run * shape_.experts, first_row,
                    min(first_row + params_.sums.rows_per_job, params_.by_rank.rows)};
      if (__builtin_expect(params_.peers.own != nullptr, 0))
        sum.add(params_, [&](int row, int left, auto& counts) {
          Inbox(params_.peers, shape_, call)
              .receive(row, left, sum.expert, counts, cuda::memory_order_relaxed);
        });
      else
        sum.add(params_);
      team.add(planner_.plan.totals[sum.expert], sum.total);
      team.add(earlier_[sum.expert], sum.earlier);
    });
    if (team.is_first()) *call_ = call;
  }

  __device__ __forceinline__ void compare_checksum_of(int row) const {
    if (!params_.peers.own) return compare_checksum(params_, row);
    uint32_t first[1], own[1];
    inbox().receive(0, 1, shape_.experts, first, cuda::memory_order_relaxed);
    inbox().receive(row, 1, shape_.experts, own, cuda::memory_order_acquire);
    compare_checksums(own[0], first[0]);
  }

  template <class Id>
  __device__ __forceinline__ void find_ordinals(const Id* ids, Ordinals::Batch& first) const {
    const Copies& copies = planner_.copies;
    const int splits = copies.sizes->splits, edges = copies.sizes->edges;
    const RoutingTeam team;  // side jobs go to its last warps, which small inputs leave idle
    team.each_from_the_end(params_.by_rank.rows, [&](int row) { compare_checksum_of(row); });
    team.each_from_the_end(edges, [&](int at) { assigner_.read_holders_picks(counts(), at); });
    if (writes_traffic())
      team.each_from_the_end(shape_.slots, [&](int i) { assigner_.read_arriving(counts(), i); });
    const bool has_picks = ordinals_.has_picks();
    if (has_picks) ordinals_.count(assigner_, ids, params_.picks.valid_size(), splits);
    ordinals_.sum(splits);
    Cluster::arrive_with_no_news();
    if (writes_traffic())
      team.each_from_the_end(shape_.per_rank.value(), [&](int i) { assigner_.sum_arriving(i); });
    if (writes_traffic() && params_.recording.rows)
      team.each_from_the_end(shape_.experts, [&](int expert) {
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
  const int experts = arguments.setup.shape.experts, rows = max(arguments.by_rank.rows, 1);
  const int runs = min(max(kDispatchThreads / experts, 1), ceil_div(rows, ColumnSum::kRowsAtOnce));
  const CountSums sums{ceil_div(rows, runs), runs * experts, Divisor(experts)};
  LaidOut<DispatchParams> params{{arguments, sums, kRoutingThreads / 32}};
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
