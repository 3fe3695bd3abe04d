// The pieces of a plan on one block, in shared memory.
//
// The block builds the index and the first guess. One warp runs the planner if the placement is
// narrow, and else the block does. Then the block breaks the ties. The builder, either graph and
// the tie breaker are never at work together, and so share their memory.
#pragma once

#include "lplb/balance/list_graph.h"
#include "lplb/balance/ties.h"
#include "lplb/balance/warp_graph.cuh"

namespace lplb::balance {

// Every thread calls each function. The caller clears, and after a barrier lets `builder` build and
// fills plan.totals. After another barrier it runs.
struct BlockPlanner {
  // Arrays that are taken after these may be used from the start of run() on.
  LPLB_HOST_DEVICE BlockPlanner(Arena& shared, const Setup& setup)
      : team(shared, 2),
        copies(shared, setup.shape),
        plan(shared, setup),
        sets_(shared.take<Incidence::Sets>(1)),
        builder(shared.lend([&] { return CopiesBuilder(shared, copies); })),
        rooms_(shared, setup.shape),
        tables_(shared.share([&] { return shared.take<Incidence::Tables>(1); })),
        queues_(shared.share([&] { return Queues(shared, setup.shape); })),
        ties_(shared.share([&] { return TieBreaker(shared, copies, plan); })) {
    shared.end_sharing();
  }

  __device__ __forceinline__ void clear() const {
    builder.clear(team);
    plan.clear(team, copies.shape);
    incidence().clear(team);
  }

  // The other warps run `meanwhile` while the first plans. Ends with a barrier.
  template <class Meanwhile>
  __device__ __forceinline__ void run(Meanwhile meanwhile) const {
    const Copies::Sizes sizes = *copies.sizes;
    incidence().fill(copies);
    plan.start(team, copies);
    __syncthreads();
    if (warp_id() != 0)
      meanwhile();
    else if (Incidence::fits(sizes, 32))
      improve(WarpGraph<1>(copies, plan, incidence()));
    else if (Incidence::fits(sizes))
      improve(WarpGraph<2>(copies, plan, incidence()));
    if (!Incidence::fits(sizes)) improve(ListGraph(team, copies, plan, queues_));
    __syncthreads();
    if (!plan.counts_picks()) ties_.run(team);
  }

  const BlockTeam team;
  const Copies copies;
  const Plan plan;

 private:
  Incidence::Sets* const sets_;

 public:
  const CopiesBuilder builder;

 private:
  __device__ __forceinline__ Incidence incidence() const { return {sets_, tables_}; }

  template <class Graph>
  __device__ __forceinline__ void improve(Graph graph) const {
    Planner(graph, copies, plan, rooms_).run();
  }

  const Rooms rooms_;
  Incidence::Tables* const tables_;
  const Queues queues_;
  const TieBreaker ties_;
};

}  // namespace lplb::balance
