// Finds the plan with the least peak if the placement is a pseudoforest of at most kMaxForestEdges
// edges. Most placements with up to one spare slot per rank are. Read plan.h first for tiles, and
// orientation.h for parent and child edges.
//
// For a given limit on the peak, a tree is solved by eliminating leaves: each rank takes as many
// tiles of the split above it as it has room for, and the split's parent rank must take the rest.
// Here, a split's tiles travel once round the ring of its edges. With a limit of 10:
//
//     parent edge --9 tiles--> child --5 tiles--> child --2 tiles--> the parent's rank
//                              6 fixed, keeps 4   7 fixed, keeps 3   must keep 2
//
// What a rank can keep depends on what its other splits leave to it. So all edges, one thread each,
// recompute what they pass on until nothing changes. This Jacobi iteration needs no order of the
// leaves, and also works on a cycle: no outflow falls if an inflow rises, and each is bounded, so
// from below they settle.
//
// The limit starts at a lower bound, and rises by Dinkelbach's method (Management Science, 1967),
// which is Newton's method for the largest ratio: here, of tiles to the ranks that must hold them.
// Each amount of tiles carries its slope, the number of full ranks that it has overflowed from. If
// a rank must keep more than the limit, then the limit must rise by at least its excess divided
// among it and those ranks. Likewise, if T tiles fit only on a cycle's ranks and on the full ranks
// that overflow into those, R ranks in all, then the limit must be at least T / R.
//
// Each rank is checked against the limit by its child edge, and a root, which has none, by its
// parent edges. A child may pass on more than it received, but then its rank fails that check.
//
// Invariant: an edge passes on no more than it must in any plan within the limit. So the limit
// never exceeds the least peak, and the first limit that is met is optimal.
//
// The arrays here are scratch. They are free again at the first barrier after run().
#pragma once

#include "lplb/balance/orientation.h"
#include "lplb/balance/plan.h"

namespace lplb::balance {

class ForestPlanner {
 public:
  LPLB_HOST_DEVICE ForestPlanner(Arena& arena, const Copies& copies, const Plan& plan)
      : copies_(copies),
        plan_(plan),
        inflow_(arena.take<Amount>(2 * copies_.shape.ranks)),
        outflow_(arena.take<Amount>(kMaxForestEdges)),
        on_cycle_(arena.take<Amount>(kMaxForestEdges)) {}

  // Call it after Plan::init_loads(), with no barrier needed between. It returns false, and leaves
  // the plan as it was, if Plan::initial_limit() is 0. There is no barrier at the end.
  template <class Team>
  LPLB_HOST_DEVICE bool run(const Team& team) const {
    team.each_from_the_end(copies_.shape.ranks,
                           [&](int rank) { inflow_[2 * rank] = inflow_[2 * rank + 1] = {}; });
    typename Team::template Own<EdgeState, kMaxForestEdges> own_edges(copies_.sizes->edges);
    own_edges.each([&](int at, EdgeState& own) { init(at, own); });
    team.sync();  // The scratch is cleared, and the plan's sums are complete.
    int limit = plan_.initial_limit(copies_);
    if (!limit) return false;
    team.each(1, [&](int) { *plan_.peak = limit; });

    // Iterate until the flows are steady and nothing exceeds the limit.
    LPLB_ROLLED
    for (int rise = 0;; limit += rise) {
      iterate(team, own_edges, limit, rise);
      bool changed = false;
      own_edges.each([&](int, EdgeState& own) { changed |= check(team, own, limit); });
      changed = team.any(changed);  // After this barrier, the peak is the highest bound found.
      rise = *plan_.peak - limit;
      if (!rise && !changed) break;
    }

    // Each copy keeps the tiles that reach it and that it does not pass on.
    own_edges.each([&](int, EdgeState& own) {
      plan_.set_quota(team, own.edge, own.received - (own.is_child ? own.outflow[1].tiles : 0));
    });
    return true;
  }

 private:
  // A check costs about as much as this many iterations. The number is even, so that the last
  // iteration writes buffer 1. It is above 2, since a check compares the last two iterations, and
  // the first one starts from an extrapolation.
  static constexpr int kIterationsPerCheck = 6;
  static_assert(kIterationsPerCheck % 2 == 0 && kIterationsPerCheck > 2);

  struct alignas(8) Amount {
    uint32_t tiles;
    uint32_t ranks;  // the slope: if the limit rises by one, each of them takes one more tile
  };

  // On a GPU, this is in the registers of the edge's thread.
  struct EdgeState : RingEdge, Role {
    int fixed;                     // the tiles on its rank that cannot move
    int min_outflow, max_outflow;  // for a parent edge, both are all of the split's tiles
    int next_rank;                 // which its outflow goes to
    bool checks_rank;              // if not, it checks its split's cycle
    uint32_t received;             // the outflow of the previous edge in the ring
    Amount inflow;                 // of its rank, over all of that rank's edges
    Amount outflow[2];             // its terms in the two buffers of `inflow_`
    Amount cycle_term;             // its term in `on_cycle_`
  };

  LPLB_HOST_DEVICE void init(int at, EdgeState& own) const {
    static_cast<RingEdge&>(own) = RingEdge::of(copies_, at);
    static_cast<Role&>(own) = copies_.roles[at];
    own.fixed = plan_.fixed[own.edge.rank()];
    own.max_outflow = plan_.tile.ceil(plan_.total(own.split.expert));
    own.min_outflow = own.is_child ? 0 : own.max_outflow;
    own.next_rank = copies_.edges[own.next].rank();
    own.checks_rank = own.is_child || own.is_on_root;
    own.inflow = own.outflow[0] = own.outflow[1] = {};
    own.cycle_term = on_cycle_[at] = {};
  }

  // An iteration reads one buffer of the ranks' inflows, updates the other, and ends with a
  // barrier. `rise` is how far the limit has risen since the last call.
  template <class Team, class OwnEdges>
  LPLB_HOST_DEVICE void iterate(const Team& team, OwnEdges& own_edges, int limit, int rise) const {
    LPLB_UNROLLED
    for (int iteration = 0; iteration < kIterationsPerCheck; ++iteration) {
      own_edges.each([&](int at, EdgeState& own) {
        Amount& inflow = own.inflow;
        // At a new limit, each counted rank takes at most `rise` more, so the invariant still
        // holds.
        if (iteration == 0)
          inflow.tiles -= min<uint64_t>(inflow.tiles, uint64_t(rise) * inflow.ranks);
        else
          inflow = inflow_[2 * own.edge.rank() + 1 - iteration % 2];
        const int excess = int(inflow.tiles) + (own.fixed - limit);
        const int tiles = min(max(excess, own.min_outflow), own.max_outflow);
        const Amount outflow{.tiles = uint32_t(tiles),
                             .ranks = tiles > own.min_outflow ? inflow.ranks + 1 : 0};
        replace_term(team, inflow_[2 * own.next_rank + iteration % 2], own.outflow[iteration % 2],
                     outflow);
        if (iteration < kIterationsPerCheck - 1) return;
        outflow_[at] = outflow;
        add_to_cycle(team, own, limit);
      });
      team.sync();
    }
  }

  // Sums each cycle's T and R in `on_cycle_`. Each child edge adds its rank's fixed tiles plus
  // inflow minus outflow. What flows round the cycle cancels, so only the sum has a meaning. The
  // last iteration read its inflow from buffer 0, so it is that buffer's outflows that cancel.
  // The full ranks that overflow into the cycle hold `limit` tiles each, which count in T. A single
  // term may wrap round, but the sum does not.
  template <class Team>
  LPLB_HOST_DEVICE void add_to_cycle(const Team& team, EdgeState& own, uint32_t limit) const {
    if (!own.is_child || own.cycle < 0) return;
    const uint32_t full_ranks = own.inflow.ranks - own.outflow[0].ranks;
    const uint32_t kept = own.fixed + own.inflow.tiles - own.outflow[0].tiles;
    replace_term(team, on_cycle_[own.cycle], own.cycle_term,
                 {.tiles = kept + full_ranks * limit, .ranks = full_ranks + 1});
  }

  // The Newton step: raises the peak to the bound that this edge's rank or cycle proves. Returns
  // whether the last iteration changed the edge's outflow.
  template <class Team>
  LPLB_HOST_DEVICE bool check(const Team& team, EdgeState& own, uint32_t limit) const {
    const Amount inflow = own.inflow = inflow_[2 * own.edge.rank() + 1];
    const Amount received = outflow_[own.previous];
    // A rank may refuse what comes by its child edge, and must keep all other inflow.
    const Amount refusable = own.is_child ? received : Amount{};
    own.received = received.tiles;
    // An edge with no cycle reads entry 0, which is either zero or a valid bound of another cycle.
    Amount held = on_cycle_[max<int>(own.cycle, 0)];
    if (own.checks_rank) {
      const uint32_t full_ranks = inflow.ranks - refusable.ranks;
      held = {.tiles = own.fixed + inflow.tiles - refusable.tiles, .ranks = full_ranks + 1};
    }
    // A cycle's tiles include those on its full ranks, and a single rank's do not.
    const int64_t excess = held.tiles - int64_t(limit) * (own.checks_rank ? 1 : held.ranks);
    if (excess > 0) team.raise(*plan_.peak, limit + ceil_div(uint32_t(excess), held.ranks));
    return own.outflow[0].tiles != own.outflow[1].tiles;
  }

  // Adds only the difference, so that a sum never has to be cleared between iterations.
  template <class Team>
  LPLB_HOST_DEVICE static void replace_term(const Team& team, Amount& sum, Amount& term,
                                            Amount new_term) {
    team.add(sum.tiles, new_term.tiles - term.tiles);
    team.add(sum.ranks, new_term.ranks - term.ranks);
    term = new_term;
  }

  const Copies copies_;
  const Plan plan_;
  Amount* const inflow_;    // [rank][buffer]
  Amount* const outflow_;   // [edge], of the last iteration before a check
  Amount* const on_cycle_;  // [Role::cycle]
};

}  // namespace lplb::balance
