// Planner in a block's shared memory. The whole block gets the index, and its first warps plan.
//
// FlowPlanner runs on one of those warps if the placement is narrow, and else on all of them.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "lplb/balance/planner.h"
#include "lplb/balance/warp_graph.cuh"

namespace lplb::balance {

constexpr int kPlanningThreads = kMaxForestEdges;
using PlanningTeam = PartOfBlock<0, kPlanningThreads, 1>;

// A thread for each slot, as far as a block has them.
constexpr int kMaxPlannerThreads = 1024;
inline int threads_for(const Shape& shape) {
  return min(max(round_up(shape.slots, 32), +kPlanningThreads), +kMaxPlannerThreads);
}

// The functions stand in the order of their use.
template <bool kFills>
class BlockPlanner : public Planner {
 public:
  LPLB_HOST_DEVICE BlockPlanner(Arena& shared, const Setup& setup)
      : Planner(shared, setup),
        setup_(setup),
        placer_(shared.lend([&] { return OwnPlacer(shared, setup, copies, plan); })),
        flow_(shared.share([&] { return FlowMemory(shared, setup.shape); })) {
    shared.end_sharing();
  }

  // Copies the stored index, and returns whether it is that of phy2log. `meanwhile` can start loads
  // of its own, which then wait for memory together with these. Ends with a barrier.
  template <class Meanwhile>
  __device__ __forceinline__ bool load_index(Meanwhile meanwhile) const {
    constexpr int kPiece = Arena::kAlignment;
    const auto* const stored = static_cast<const char*>(setup_.stored_index);
    const int slots = copies.shape.slots;
    // Without an index, any memory will do. So the loads need no branch, at which they would wait.
    const int16_t* const indexed =
        stored ? Copies::placement_of(stored) : reinterpret_cast<const int16_t*>(setup_.phy2log);
    const int first = min<int>(threadIdx.x, slots - 1);
    const int64_t first_held = setup_.phy2log[first];
    const int first_indexed = indexed[first];
    ReversedBlockTeam().each(stored ? copies.bytes() / kPiece : 0, [&](int i) {
      __pipeline_memcpy_async(copies.memory() + i * kPiece, stored + i * kPiece, kPiece);
    });
    meanwhile();
    bool differs = !stored | (first_held != first_indexed);
#pragma unroll 1
    for (int slot = threadIdx.x + blockDim.x; slot < slots; slot += blockDim.x)
      differs |= setup_.phy2log[slot] != indexed[slot];
    __pipeline_commit();
    __pipeline_wait_prior(0);
    return !__syncthreads_or(differs);
  }

  // Needs plan.totals filled, and the rest of the plan cleared. Unless it `has_index`, it indexes
  // `phy2log`, or the placer's result if that is null. Begins after a barrier, and ends with one.
  __device__ __forceinline__ void prepare(bool has_index, const int64_t* phy2log) const {
    const BlockTeam block;
    if (__builtin_expect(!has_index, 0)) {
      builder.clear(block);
      if (kFills && !phy2log) plan.clear_after_placing(block, copies.shape);
      __syncthreads();
      builder.find_holders(block, phy2log);
      __syncthreads();
      builder.add_edges(block);
    }
    plan.add_unsplit(ReversedBlockTeam(), copies);
    __syncthreads();
  }

  // The threads of PlanningTeam call.
  __device__ __forceinline__ void run() const {
    const PlanningTeam team{flow_.partial};
    if constexpr (kFills) {
      const bool is_solved = *plan.peak;
      team.sync();  // before a planner writes it
      if (is_solved) return keep_placers_quotas(team);
    }
    Planner::run(team, [&] {
      const Copies::Sizes sizes = *copies.sizes;
      if (sizes.form == Copies::Form::kNearForest) team.sync();  // ForestPlanner had the memory
      flow_.incidence.clear(team);
      team.sync();
      plan.guess_splits(team, copies);
      if (Incidence::fits(sizes)) flow_.incidence.fill(team, copies);
      team.sync();
      if (!Incidence::fits(sizes)) return improve(ListGraph(team, copies, plan, flow_.queues));
      if (warp_id() != 0) return;
      if (sizes.linked > 32)
        improve(WarpGraph<2, 2>(copies, plan, flow_.incidence));
      else if (sizes.splits > 32)
        improve(WarpGraph<1, 2>(copies, plan, flow_.incidence));
      else
        improve(WarpGraph<1, 1>(copies, plan, flow_.incidence));
    });
  }

  // On the whole block. Ends with a barrier, ready to prepare() for the filled placement.
  __device__ __forceinline__ void place() const {
    if constexpr (kFills)
      if (PlanningTeam::holds_this_warp()) placer_.run(PlanningTeam());
    __syncthreads();
  }

 private:
  struct NoPlacer {
    LPLB_HOST_DEVICE NoPlacer(Arena&, const Setup&, const Copies&, const Plan&) {}
  };
  using OwnPlacer = std::conditional_t<kFills, Placer, NoPlacer>;
  static_assert(Placer::kMostAttempts == kPlanningThreads / 32);

  struct FlowMemory {
    LPLB_HOST_DEVICE FlowMemory(Arena& shared, const Shape& shape)
        : partial(shared.take<PlanningTeam::Partial>(1)),
          rooms(shared, shape),
          incidence{shared.take<Incidence::Sets>(1),
                    shared.share([&] { return shared.take<Incidence::Tables>(1); })},
          queues(shared, shape) {}

    PlanningTeam::Partial* partial;
    Rooms rooms;
    Incidence incidence;
    Queues queues;
  };

  template <class Graph>
  __device__ __forceinline__ void improve(Graph graph) const {
    FlowPlanner(graph, copies, plan, flow_.rooms).run();
  }

  const Setup& setup_;
  const OwnPlacer placer_;
  const FlowMemory flow_;
};

}  // namespace lplb::balance
