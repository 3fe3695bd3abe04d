// Planner on the first warps of a block, in shared memory.
//
// FlowPlanner runs on one of those warps if the placement is narrow, and else on all of them.
#pragma once

#include "lplb/balance/planner.h"
#include "lplb/balance/warp_graph.cuh"

namespace lplb::balance {

constexpr int kPlanningThreads = kMaxForestEdges;
using PlanningTeam = PartOfBlock<0, kPlanningThreads, 1>;

template <bool kFills>
class BlockPlanner : public Planner {
 public:
  LPLB_HOST_DEVICE BlockPlanner(Arena& shared, const Setup& setup)
      : Planner(shared, setup),
        placer_(shared.lend([&] { return OwnPlacer(shared, setup, copies, plan); })),
        flow_(shared.share([&] { return FlowMemory(shared, setup.shape); })) {
    shared.end_sharing();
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
      flow_.incidence.clear(team);
      team.sync();
      if (!Incidence::fits(sizes)) return improve(ListGraph(team, copies, plan, flow_.queues));
      flow_.incidence.fill(team, copies);
      team.sync();
      if (warp_id() != 0) return;
      if (Incidence::fits(sizes, 32))
        improve(WarpGraph<1>(copies, plan, flow_.incidence));
      else
        improve(WarpGraph<2>(copies, plan, flow_.incidence));
    });
  }

  // After run(), on the whole block. It ends with a barrier, ready to index the filled placement.
  __device__ __forceinline__ void place_and_clear() const {
    if constexpr (kFills)
      if (PlanningTeam::holds_this_warp()) placer_.run(PlanningTeam());
    __syncthreads();
    clear_after_placing(BlockTeam());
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

  const OwnPlacer placer_;
  const FlowMemory flow_;
};

}  // namespace lplb::balance
