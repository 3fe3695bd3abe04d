// Planning: a placement and each expert's picks in, quotas out. For any Team.
//
// Experts that one rank holds go there. The tiles of the others are placed by ForestPlanner where
// that applies, and else by FlowPlanner; both reach the least peak. TieBreaker then turns tiles
// into picks. These three and the index's builders are never at work together, and share memory.
#pragma once

#include "lplb/balance/forest_planner.h"
#include "lplb/balance/list_graph.h"
#include "lplb/balance/placer.h"
#include "lplb/balance/ties.h"

namespace lplb::balance {

class Planner {
 public:
  // Arrays that are taken after these may be used from the start of run() on.
  LPLB_HOST_DEVICE Planner(Arena& arena, const Setup& setup)
      : copies(arena, setup.shape),
        plan(arena, setup),
        builder(arena.lend([&] { return CopiesBuilder(arena, copies); })),
        orientation(arena.share([&] { return Orientation(arena, copies); })),
        forest_(arena.share([&] { return ForestPlanner(arena, copies, plan); })),
        ties_(arena.share([&] { return TieBreaker(arena, copies, plan); })) {}

  // After Plan::add_unsplit(). `flow` calls Plan::guess_splits(), and then runs FlowPlanner on a
  // Graph. This ends with a barrier.
  template <class Team, class Flow>
  LPLB_HOST_DEVICE void run(const Team& team, Flow flow) const {
    plan.sum_up(team, copies.shape);
    if (!copies.sizes->splits) return team.sync();
    if (copies.sizes->form == Copies::Form::kUnknown) orientation.run(team);
    if (copies.sizes->form != Copies::Form::kNearForest || !forest_.run(team)) flow();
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
  const Orientation orientation;

 private:
  const ForestPlanner forest_;
  const TieBreaker ties_;
};

}  // namespace lplb::balance
