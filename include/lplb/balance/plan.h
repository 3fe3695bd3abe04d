// The arrays of a plan, and the steps that all planners share. A plan takes each expert's picks,
// and gives each slot a quota, so that the busiest rank has the least possible load: the "peak".
//
// A slot costs ceil(quota / tile) tiles. However an expert is split, it costs at least
// ceil(picks / tile). So the planners (planner.h) distribute that many whole tiles, and turn them
// back into picks at the end. With a tile of 1, tiles are picks.
//
// An expert that only one rank holds is "fixed" load, so only the splits (copies.h) need planning.
#pragma once

#include "lplb/balance/copies.h"

namespace lplb::balance {

// A sum of counts can exceed 32 bits, which is the width of a Team's atomics. So the counts' two
// halves are summed apart. With at most kMaxSlots terms, neither sum can wrap.
constexpr int kHalfBits = 16;
LPLB_HOST_DEVICE uint32_t high_half(uint32_t count) { return count >> kHalfBits; }
LPLB_HOST_DEVICE uint32_t low_half(uint32_t count) { return count & ((1u << kHalfBits) - 1); }
LPLB_HOST_DEVICE uint64_t join_halves(uint32_t high_sum, uint32_t low_sum) {
  return (uint64_t(high_sum) << kHalfBits) + low_sum;
}

// The steps are listed in the order of their use. They have no barriers, so the caller puts one
// between each two.
struct Plan {
  struct alignas(16) Sums {
    uint32_t high, low;  // the tiles on all linked ranks; see join_halves()
    uint32_t max_fixed;  // over all ranks
  };

  LPLB_HOST_DEVICE Plan(Arena& arena, const Setup& setup)
      : tile(setup.tile),
        totals(arena.take<uint32_t>(setup.shape.experts)),
        quotas(arena.take<uint32_t>(setup.shape.slots)),
        fixed(arena.take<uint32_t>(setup.shape.ranks)),
        load(arena.take<uint32_t>(setup.shape.ranks)),
        picks(arena.take<uint32_t>(setup.shape.ranks)),
        sums(arena.take<Sums>(1)),
        peak(arena.take<uint32_t>(1)) {}

  // The sum of the ranks' counts may have wrapped. The mask keeps it from being negative as an int,
  // which is all that the planners need to give valid slots.
  LPLB_HOST_DEVICE uint32_t total(int expert) const { return totals[expert] & kMaxCount; }
  LPLB_HOST_DEVICE bool tiles_are_picks() const { return tile.value() == 1; }

  // Leaves `totals` to the caller.
  template <class Team>
  LPLB_HOST_DEVICE void clear(const Team& team, const Shape& shape) const {
    team.each(shape.slots, [&](int slot) { quotas[slot] = 0; });
    team.each(1, [&](int) { *peak = 0; });
    clear_sums(team, shape);
  }

  // Replaces clear() before the second plan, which is for the placement that Placer has filled. If
  // Placer has set the peak, its quotas are optimal, and so they are kept.
  template <class Team>
  LPLB_HOST_DEVICE void clear_after_placing(const Team& team, const Shape& shape) const {
    if (!*peak) team.each(shape.slots, [&](int slot) { quotas[slot] = 0; });
    clear_sums(team, shape);
  }

  // Gives each expert that is not split to its one rank, and sums the tiles on the linked ranks.
  // It may run at the same time as CopiesBuilder::add_edges().
  template <class Team>
  LPLB_HOST_DEVICE void add_unsplit(const Team& team, const Copies& copies) const {
    uint32_t high = 0, low = 0;
    team.each_from_the_end(copies.shape.experts, [&](int expert) {
      const uint32_t count = total(expert), tiles = tile.ceil(count);
      if (!copies.is_split(expert)) {
        const int slot = copies.experts[expert].slot(), rank = copies.shape.rank_of(slot);
        quotas[slot] = count;
        team.add(fixed[rank], tiles);
        if (!tiles_are_picks()) team.add(picks[rank], count);
        if (!copies.is_linked(rank)) return;
      }
      high += high_half(tiles);
      low += low_half(tiles);
    });
    team.add_all(sums->high, high);
    team.add_all(sums->low, low);
  }

  template <class Team>
  LPLB_HOST_DEVICE void init_loads(const Team& team, const Shape& shape) const {
    uint32_t max_fixed = 0;
    team.each_from_the_end(shape.ranks, [&](int rank) {
      load[rank] = fixed[rank];
      max_fixed = max(max_fixed, load[rank]);
    });
    team.raise_all(sums->max_fixed, max_fixed);
  }

  // A lower bound on the peak: the linked ranks' mean, or the greatest fixed load. It is 0 if there
  // is nothing to move, or so much that a planner's sums would overflow.
  LPLB_HOST_DEVICE uint32_t initial_limit(const Copies& copies) const {
    const uint64_t sum = join_halves(sums->high, sums->low);
    if (sum == 0 || sum > kMaxCount) return 0;
    const uint32_t mean = ceil_div(uint32_t(sum), copies.sizes->linked);
    return max(mean, min(sums->max_fixed, +kMaxCount));
  }

  // FlowPlanner's starting point. Picks are split evenly, which is near the answer. Larger tiles
  // all start on one copy, so that an expert is split only where the peak needs it.
  template <class Team>
  LPLB_HOST_DEVICE void guess_quotas(const Team& team, const Copies& copies) const {
    if (tiles_are_picks()) {
      team.each(copies.sizes->edges, [&](int at) {
        const Edge edge = copies.edges[at];
        const Split split = copies.splits[edge.split()];
        // Over i = 0, ..., n - 1, the quotients (total + i) / n add up to the total.
        set_quota(team, edge, (total(split.expert) + at - split.begin) / split.holders());
      });
      return;
    }
    team.each(copies.sizes->splits, [&](int index) {
      const Split split = copies.splits[index];
      set_quota(team, lightest_holder(copies, split), tile.ceil(total(split.expert)));
    });
  }

  // For a copy whose tiles are not in its rank's load yet.
  template <class Team>
  LPLB_HOST_DEVICE void set_quota(const Team& team, Edge edge, uint32_t tiles) const {
    quotas[edge.slot()] = tiles;
    team.add(load[edge.rank()], tiles);
  }

  Divisor tile;
  uint32_t* totals;  // [expert]: its picks, over all ranks
  uint32_t* quotas;  // [slot]: in picks, but those of splits are in tiles until TieBreaker runs
  uint32_t* fixed;   // [rank]: the tiles that cannot move
  uint32_t* load;    // [rank]: all tiles
  uint32_t* picks;   // [rank]: only for tiles above 1; TieBreaker adds the splits' picks
  Sums* sums;
  uint32_t* peak;  // in tiles, or 0 if nothing could be planned

 private:
  template <class Team>
  LPLB_HOST_DEVICE void clear_sums(const Team& team, const Shape& shape) const {
    team.each(shape.ranks, [&](int rank) { fixed[rank] = picks[rank] = 0; });
    team.each(1, [&](int) { *sums = {}; });
  }

  // The holder with the fewest fixed tiles, then with the fewest picks, then with the lowest rank.
  LPLB_HOST_DEVICE Edge lightest_holder(const Copies& copies, Split split) const {
    Edge lightest{};
    uint64_t least_weight = ~uint64_t(0);
    LPLB_ROLLED
    for (int at = split.end - 1; at >= split.begin; --at) {
      const Edge edge = copies.edges[at];
      const uint64_t weight = uint64_t(fixed[edge.rank()]) << 32 | picks[edge.rank()];
      if (weight <= least_weight) {
        least_weight = weight;
        lightest = edge;
      }
    }
    return lightest;
  }
};

// The expert that the caller should have in a slot, or -1. A new copy that gets no picks is left
// out, since its weights would be transferred for nothing.
LPLB_HOST_DEVICE int expert_to_hold(const Setup& setup, const Copies& copies,
                                    const uint32_t* quotas, int slot) {
  const bool is_unused = setup.fill.target && !quotas[slot] && setup.phy2log[slot] < 0;
  return is_unused ? -1 : copies.expert_in[slot];
}

}  // namespace lplb::balance
