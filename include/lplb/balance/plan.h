// A plan: each expert's picks in, each slot's quota out. This is its memory and its first guess.
//
// A slot costs ceil(quota / tile) tiles. However an expert is split, it costs at least
// ceil(picks / tile), so the least peak is that of the plan for those numbers. Planner (planner.h)
// finds it, and TieBreaker (ties.h) turns its tiles back into picks. With a tile of 1 they are
// picks.
#pragma once

#include "lplb/balance/copies.h"

namespace lplb::balance {

struct Plan {
  LPLB_HOST_DEVICE Plan(Arena& arena, const Setup& setup)
      : tile(setup.tile),
        totals(arena.take<uint32_t>(setup.shape.experts)),
        quotas(arena.take<uint32_t>(setup.shape.slots)),
        fixed(arena.take<uint32_t>(setup.shape.ranks)),
        load(arena.take<uint32_t>(setup.shape.ranks)),
        picks(arena.take<uint32_t>(setup.shape.ranks)),
        peak(arena.take<int>(1)) {}

  // Sums over ranks can wrap. Any count that is not negative keeps the planner sound.
  LPLB_HOST_DEVICE uint32_t total(int expert) const { return totals[expert] & kMaxCount; }
  LPLB_HOST_DEVICE bool counts_picks() const { return tile.value() == 1; }

  // All but `totals`. A barrier must come between this and start().
  template <class Team>
  LPLB_HOST_DEVICE void clear(const Team& team, const Shape& shape) const {
    team.each(shape.slots, [&](int slot) { quotas[slot] = 0; });
    team.each(shape.ranks, [&](int rank) { fixed[rank] = load[rank] = picks[rank] = 0; });
    team.each(1, [&](int) { *peak = 0; });
  }

  // Picks start evenly split, which is nearest to the answer. Tiles start with one copy, so that an
  // expert is split only where the peak needs it. No barrier at the end.
  template <class Team>
  LPLB_HOST_DEVICE void start(const Team& team, const Copies& copies) const {
    team.each(copies.shape.experts, [&](int index) {
      const Expert expert = copies.experts[index];
      if (expert.split() >= 0 || expert.slot() < 0) return;
      const uint32_t count = quotas[expert.slot()] = total(index);
      const int rank = copies.shape.rank_of(expert.slot());
      team.add(fixed[rank], tile.ceil(count));
      if (!counts_picks()) team.add(picks[rank], count);
    });
    if (counts_picks()) {
      team.each(copies.sizes->edges, [&](int at) {
        const Edge edge = copies.edges[at];
        const Split split = copies.splits[edge.split()];
        give(team, edge, (total(split.expert) + at - split.begin) / split.holders());
      });
      return;
    }
    team.sync();
    team.each(copies.sizes->splits, [&](int index) {
      const Split split = copies.splits[index];
      give(team, lightest_holder(copies, split), tile.ceil(total(split.expert)));
    });
  }

  Divisor tile;
  uint32_t* totals;  // picks of each expert
  uint32_t* quotas;  // of each slot; until the ties are broken, those of splits are in tiles
  uint32_t* fixed;   // tiles on each rank that cannot move
  uint32_t* load;    // tiles of splits on each linked rank; the planner adds `fixed`
  uint32_t* picks;   // on each rank, if a tile is more than a pick; TieBreaker adds the splits'
  int* peak;         // in tiles, or 0 if nothing could be planned

 private:
  template <class Team>
  LPLB_HOST_DEVICE void give(const Team& team, Edge edge, uint32_t tiles) const {
    quotas[edge.slot()] = tiles;
    team.add(load[edge.rank()], tiles);
  }

  LPLB_HOST_DEVICE Edge lightest_holder(const Copies& copies, Split split) const {
    Edge lightest{};
    uint64_t least_weight = ~uint64_t(0);
    LPLB_ROLLED
    for (int at = split.end - 1; at >= split.begin; --at) {
      const Edge edge = copies.edges[at];
      const uint64_t weight = uint64_t(fixed[edge.rank()]) << 32 | picks[edge.rank()];
      if (weight <= least_weight) least_weight = weight, lightest = edge;
    }
    return lightest;
  }
};

}  // namespace lplb::balance
