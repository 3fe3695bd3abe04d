// Planner on one thread block, with all of its arrays in shared memory.
//
// The whole block loads or builds the index. Then only its first eight warps plan, with a barrier
// of their own, so that the others are free for other work. FlowPlanner runs on just one warp if
// the graph fits WarpGraph, which needs no barrier between warps, and otherwise on all eight.
//
// A kernel calls the functions in this order:
//   load_index()   whole block
//   prepare()      whole block
//   run()          PlanningTeam
// To fill empty slots (kFills), it then calls place() on the whole block, and prepare() and run()
// again. Without kFills, Placer takes neither code nor memory.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "lplb/balance/planner.h"
#include "lplb/balance/warp_graph.cuh"

namespace lplb::balance {

constexpr int kPlanningThreads = kMaxForestEdges;  // one for each edge of a pseudoforest
constexpr int kPlanningBarrier = 1;                // __syncthreads() uses barrier 0
using PlanningTeam = PartOfBlock<0, kPlanningThreads, kPlanningBarrier>;

constexpr int kMaxPlannerThreads = 1024;

// The size of a block: one thread for each slot if possible, and at least PlanningTeam.
inline int threads_for(const Shape& shape) {
  return min(max(round_up(shape.slots, kWarpSize), +kPlanningThreads), +kMaxPlannerThreads);
}

template <bool kFills>
class BlockPlanner : public Planner {
 public:
  LPLB_HOST_DEVICE BlockPlanner(Arena& shared, const Setup& setup)
      : Planner(shared, setup),
        setup_(setup),
        placer_(shared.lend([&] { return OptionalPlacer(shared, setup, copies, plan); })),
        flow_(shared.share([&] { return FlowMemory(shared, setup.shape); })) {
    shared.end_sharing();
  }

  // Copies the stored index to shared memory, and returns whether it is that of phy2log.
  // `meanwhile` is called while these loads are in flight, so that its own loads overlap them. This
  // ends with a barrier, and asynchronous copies that `meanwhile` has started are then complete
  // too.
  template <class Meanwhile>
  __device__ __forceinline__ bool load_index(Meanwhile meanwhile) const {
    constexpr int kCopyBytes = Arena::kAlignment;
    const auto* const stored = static_cast<const char*>(setup_.stored_index);
    const int slots = copies.shape.slots;

    // Start the loads. With no stored index, they read phy2log in its place and ignore the values.
    // That avoids a branch, at which the thread would wait for them.
    const int16_t* const indexed =
        stored ? Copies::placement_of(stored) : reinterpret_cast<const int16_t*>(setup_.phy2log);
    const int first = min<int>(threadIdx.x, slots - 1);
    const int64_t first_given = setup_.phy2log[first];
    const int first_indexed = indexed[first];
    BlockTeam().each_from_the_end(stored ? copies.bytes() / kCopyBytes : 0, [&](int i) {
      __pipeline_memcpy_async(copies.memory() + i * kCopyBytes, stored + i * kCopyBytes,
                              kCopyBytes);
    });
    meanwhile();

    // Compare the two placements.
    bool differs = !stored | (first_given != first_indexed);
#pragma unroll 1
    for (int slot = threadIdx.x + blockDim.x; slot < slots; slot += blockDim.x)
      differs |= setup_.phy2log[slot] != indexed[slot];
    __pipeline_commit();
    __pipeline_wait_prior(0);
    return !__syncthreads_or(differs);
  }

  // Builds the index unless it `has_index`, and adds the experts that are not split to the plan. A
  // null `phy2log` means the placement that place() has made. Before the first call, fill
  // plan.totals, call plan.clear(), and pass a barrier. This ends with one.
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
    plan.add_unsplit(block, copies);
    __syncthreads();
  }

  // Sets the quotas. It ends with a barrier of PlanningTeam alone.
  __device__ __forceinline__ void run() const {
    const PlanningTeam team{flow_.partial};
    if constexpr (kFills) {
      const bool has_optimal_quotas = *plan.peak;
      team.sync();  // All threads have read the peak before a planner writes it.
      if (has_optimal_quotas) return keep_placers_quotas(team);
    }
    Planner::run(team, [&] {
      const Copies::Sizes sizes = *copies.sizes;
      // ForestPlanner has given up. Wait until no thread uses its scratch, which overlaps `flow_`.
      if (sizes.form == Copies::Form::kPseudoforest) team.sync();
      flow_.incidence.clear(team);
      team.sync();  // The sets are cleared, and the loads are initialized.
      plan.guess_quotas(team, copies);
      if (Incidence::fits(sizes)) flow_.incidence.fill(team, copies);
      team.sync();  // The guess and the graph are complete.
      if (!Incidence::fits(sizes)) return run_flow(ListGraph(team, copies, plan, flow_.queues));
      if (warp_id() != 0) return;
      // A set of more than 32 vertices or splits needs two words.
      if (sizes.linked > kWarpSize)
        run_flow(WarpGraph<2, 2>(copies, plan, flow_.incidence));
      else if (sizes.splits > kWarpSize)
        run_flow(WarpGraph<1, 2>(copies, plan, flow_.incidence));
      else
        run_flow(WarpGraph<1, 1>(copies, plan, flow_.incidence));
    });
  }

  // Fills the empty slots, from the plan that run() has made. It ends with a barrier.
  __device__ __forceinline__ void place() const {
    if constexpr (kFills)
      if (PlanningTeam::holds_this_warp()) placer_.run(PlanningTeam());
    __syncthreads();
  }

 private:
  struct NoPlacer {
    LPLB_HOST_DEVICE NoPlacer(Arena&, const Setup&, const Copies&, const Plan&) {}
  };
  using OptionalPlacer = std::conditional_t<kFills, Placer, NoPlacer>;
  static_assert(Placer::kMaxAttempts == kPlanningThreads / kWarpSize, "each attempt has a warp");

  // A plan uses only one of the two Graphs, so WarpGraph's tables overlap ListGraph's queues.
  struct FlowMemory {
    LPLB_HOST_DEVICE FlowMemory(Arena& shared, const Shape& shape)
        : partial(shared.take<PlanningTeam::Partial>(1)),
          scratch(shared, shape),
          incidence{shared.take<Incidence::Sets>(1),
                    shared.share([&] { return shared.take<Incidence::Tables>(1); })},
          queues(shared, shape) {}

    PlanningTeam::Partial* partial;  // for the team's reductions
    FlowScratch scratch;
    Incidence incidence;
    Queues queues;
  };

  template <class Graph>
  __device__ __forceinline__ void run_flow(Graph graph) const {
    FlowPlanner(graph, copies, plan, flow_.scratch).run();
  }

  const Setup& setup_;
  const OptionalPlacer placer_;
  const FlowMemory flow_;
};

}  // namespace lplb::balance
