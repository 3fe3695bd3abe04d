// Turns a plan into a slot for each of one rank's picks. Written for both devices.
//
// Each holder of a split first keeps its own picks, as far as its quota allows. All other picks
// stand in one queue, by rank and then by position, and fill what is left of the quotas in order.
// Every rank can work out its own stretch of that queue, so all quotas are met with no more talk.
#pragma once

#include "lplb/balance/planner.h"

namespace lplb::balance {

// Of one split, for this rank. A pick's "ordinal" is the number of earlier picks of its expert
// here.
struct alignas(16) Route {
  uint32_t kept;   // the ordinals below this stay on this rank
  uint32_t shift;  // from any other ordinal to its place in the queue
  int own_slot;
  uint32_t first_ordinal;  // for the caller, who counts them
};

struct Router {
  LPLB_HOST_DEVICE Router(Arena& arena, Shape shape)
      : earlier(arena.take<uint32_t>(shape.experts)),
        bounds(arena.take<uint32_t>(shape.max_edges())),
        routes(arena.take<Route>(shape.max_splits())) {}

  // Adds every `step`-th row of an expert's counts, from `row` on, to its total and to `earlier`.
  template <class Team>
  LPLB_HOST_DEVICE void add_counts(const Team& team, const DispatchArguments& arguments,
                                   const PlanState& state, int expert, int row, int step) const {
    const CountsByRank& by_rank = arguments.by_rank;
    uint32_t total = 0, before = 0;
    by_rank.counts.visit([&](auto* counts) {
      for (; row < by_rank.rows; row += kLoadsInFlight * step) {
        for (int k = 0; k < kLoadsInFlight; ++k) {
          const int at = row + k * step;
          const uint32_t count =
              as_count(at < by_rank.rows ? counts[at * arguments.shape.experts + expert] : 0);
          total += count;
          before += by_rank.first_rank + at < arguments.rank ? count : 0;
        }
      }
    });
    team.add(state.totals[expert], total);
    team.add(earlier[expert], before);
  }

  // Needed for every edge before find_route().
  LPLB_HOST_DEVICE void read_own_picks(const DispatchArguments& arguments, const Tables& tables,
                                       int index) const {
    const Edge edge = tables.edges[index];
    const int row = int(edge.rank) - arguments.by_rank.first_rank;
    const int at = row * tables.shape.experts + tables.splits[edge.split].expert;
    bounds[index] =
        0 <= row && row < arguments.by_rank.rows ? as_count(arguments.by_rank.counts[at]) : 0;
  }

  LPLB_HOST_DEVICE Route find_route(const Tables& tables, const PlanState& state, int rank,
                                    int index) const {
    const Split split = tables.splits[index];
    Route route{0, earlier[split.expert], -1, 0};
    uint32_t bound = 0;
    for (int at = split.begin; at < split.end; ++at) {
      const Edge edge = tables.edges[at];
      const uint32_t quota = state.flow[edge.cell], kept = least(quota, bounds[at]);
      if (edge.rank <= rank) route.shift -= kept;
      if (edge.rank == rank) route.kept = kept, route.own_slot = edge.slot;
      bounds[at] = bound += quota - kept;
    }
    return route;
  }

  // If the counts are wrong, a pick past the queue's end goes to the last holder.
  LPLB_HOST_DEVICE int slot_of(const Tables& tables, int split, const Route& route,
                               uint32_t ordinal) const {
    if (ordinal < route.kept) return route.own_slot;
    int low = tables.splits[split].begin, high = tables.splits[split].end - 1;
    while (low < high) {
      const int middle = (low + high) >> 1;
      if (ordinal + route.shift < bounds[middle])
        high = middle;
      else
        low = middle + 1;
    }
    return tables.edges[low].slot;
  }

  static constexpr int kLoadsInFlight = 8;

  uint32_t* earlier;  // each expert's picks on lower ranks
  uint32_t* bounds;  // for each edge: the holder's own picks; then the end of its part of the queue
  Route* routes;
};

// The ids just past the routed experts are shared experts, fused into the layer after its slots.
template <class Id>
LPLB_HOST_DEVICE Expert look_up(const Tables& tables, Id id) {
  const Shape& shape = tables.shape;
  if (is_routed(id, shape.experts)) return tables.experts[id];
  return {int16_t(is_routed(id, 2 * shape.experts) ? shape.slots + id - shape.experts : -1), -1};
}

}  // namespace lplb::balance
