// Planning: a placement and each expert's picks in, quotas out. For any Team.
//
// Experts that one rank holds go there. The tiles of the others are placed by ForestPlanner where
// that applies, and else by FlowPlanner; both reach the least peak. TieBreaker then turns tiles
// into picks. These three and the index's builder are never at work together, and share memory.
#pragma once

#include "lplb/balance/forest_planner.h"
#include "lplb/balance/list_graph.h"
#include "lplb/balance/placer.h"
#include "lplb/balance/ties.h"

namespace lplb::balance {

// The functions stand in the order of their use, and need barriers between them.
class Planner {
 public:
  // Arrays that are taken after these may be used from the start of run() on.
  LPLB_HOST_DEVICE Planner(Arena& arena, const Setup& setup)
      : copies(arena, setup.shape),
        plan(arena, setup),
        builder(arena.lend([&] { return CopiesBuilder(arena, copies); })),
        forest_(arena.share([&] { return ForestPlanner(arena, copies, plan); })),
        ties_(arena.share([&] { return TieBreaker(arena, copies, plan); })) {}

  template <class Team>
  LPLB_HOST_DEVICE void clear(const Team& team) const {
    builder.clear(team);
    plan.clear(team, copies.shape);
  }

  template <class Team>
  LPLB_HOST_DEVICE void clear_after_placing(const Team& team) const {
    builder.clear(team);
    plan.clear_after_placing(team, copies.shape);
  }

  // Before this, the caller lets `builder` find the holders, and fills plan.totals.
  template <class Team>
  LPLB_HOST_DEVICE void prepare(const Team& team) const {
    builder.add_edges(team);
    plan.add_unsplit(team, copies, builder);
  }

  // `flow` starts with a barrier, and runs FlowPlanner on a Graph. This ends with a barrier.
  template <class Team, class Flow>
  LPLB_HOST_DEVICE void run(const Team& team, Flow flow) const {
    plan.sum_up(team, copies.shape);
    if (!copies.sizes->splits) return team.sync();
    if (!Orientation::is_worth_trying(*copies.sizes) || !forest_.run(team)) {
      team.sync();
      plan.guess_splits(team, copies);
      flow();
    }
    team.sync();
    if (!plan.counts_picks()) ties_.run(team);
  }

  // In the place of run(), if the placer has left the best quotas. This ends with a barrier.
  template <class Team>
  LPLB_HOST_DEVICE void keep_placers_quotas(const Team& team) const {
    if (plan.counts_picks()) return team.sync();
    plan.sum_up(team, copies.shape);
    team.sync();
    team.each(copies.sizes->edges, [&](int at) {
      plan.give(team, copies.edges[at], plan.quotas[copies.edges[at].slot()]);
    });
    team.sync();
    ties_.run(team);
  }

  LPLB_HOST_DEVICE int result(const PlanArguments& arguments, int slot) const {
    if (!arguments.gives_experts) return plan.quotas[slot];
    return expert_to_hold(arguments.setup, copies, plan.quotas, slot);
  }

  const Copies copies;
  const Plan plan;
  const CopiesBuilder builder;

 private:
  const ForestPlanner forest_;
  const TieBreaker ties_;
};

}  // namespace lplb::balance
