// A plan: each expert's picks in, each slot's quota out. This is its memory and its first guess.
//
// A slot costs ceil(quota / tile) tiles. However an expert is split, it costs at least
// ceil(picks / tile), so the least peak is that of the plan for those numbers. Planner (planner.h)
// finds it, and turns its tiles back into picks. With a tile of 1 they are picks.
#pragma once

#include "lplb/balance/copies.h"

namespace lplb::balance {

// The functions that take a Team stand in the order of their use, and need barriers between them.
struct Plan {
  struct alignas(16) Sums {
    uint32_t high, low;  // the tiles on linked ranks, in two halves, neither of which can wrap
    uint32_t most_fixed;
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

  // Sums over ranks can wrap. Any count that is not negative keeps the planner sound.
  LPLB_HOST_DEVICE uint32_t total(int expert) const { return totals[expert] & kMaxCount; }
  LPLB_HOST_DEVICE bool counts_picks() const { return tile.value() == 1; }

  // All but `totals`.
  template <class Team>
  LPLB_HOST_DEVICE void clear(const Team& team, const Shape& shape) const {
    team.each(shape.slots, [&](int slot) { quotas[slot] = 0; });
    team.each(1, [&](int) { *peak = 0; });
    clear_sums(team, shape);
  }

  // The same before the plan for a filled placement. A peak that the placer has left means that its
  // quotas are the best, so they stay.
  template <class Team>
  LPLB_HOST_DEVICE void clear_after_placing(const Team& team, const Shape& shape) const {
    if (!*peak) team.each(shape.slots, [&](int slot) { quotas[slot] = 0; });
    clear_sums(team, shape);
  }

  // May run beside CopiesBuilder::add_edges().
  template <class Team>
  LPLB_HOST_DEVICE void add_unsplit(const Team& team, const Copies& copies) const {
    uint32_t high = 0, low = 0;
    team.each(copies.shape.experts, [&](int expert) {
      const uint32_t count = total(expert), tiles = tile.ceil(count);
      if (!copies.is_split(expert)) {
        const int slot = copies.experts[expert].slot(), rank = copies.shape.rank_of(slot);
        quotas[slot] = count;
        team.add(fixed[rank], tiles);
        if (!counts_picks()) team.add(picks[rank], count);
        if (!copies.is_linked(rank)) return;
      }
      high += tiles >> 16, low += tiles & 0xffff;
    });
    team.add_all(sums->high, high), team.add_all(sums->low, low);
  }

  template <class Team>
  LPLB_HOST_DEVICE void sum_up(const Team& team, const Shape& shape) const {
    uint32_t most = 0;
    team.each_from_the_end(shape.ranks,
                           [&](int rank) { most = max(most, load[rank] = fixed[rank]); });
    team.raise_all(sums->most_fixed, most);
  }

  // A lower bound on the peak. 0 if there is nothing to move, or so much that sums would overflow.
  LPLB_HOST_DEVICE uint32_t first_limit(const Copies& copies) const {
    const uint64_t sum = (uint64_t(sums->high) << 16) + sums->low;
    if (sum == 0 || sum > kMaxCount) return 0;
    const uint32_t mean = ceil_div(uint32_t(sum), copies.sizes->linked);
    return max(mean, min(sums->most_fixed, +kMaxCount));
  }

  // Picks start evenly split, which is nearest to the answer. Tiles start with one copy, so that an
  // expert is split only where the peak needs it.
  template <class Team>
  LPLB_HOST_DEVICE void guess_splits(const Team& team, const Copies& copies) const {
    if (counts_picks()) {
      team.each(copies.sizes->edges, [&](int at) {
        const Edge edge = copies.edges[at];
        const Split split = copies.splits[edge.split()];
        give(team, edge, (total(split.expert) + at - split.begin) / split.holders());
      });
      return;
    }
    team.each(copies.sizes->splits, [&](int index) {
      const Split split = copies.splits[index];
      give(team, lightest_holder(copies, split), tile.ceil(total(split.expert)));
    });
  }

  template <class Team>
  LPLB_HOST_DEVICE void give(const Team& team, Edge edge, uint32_t tiles) const {
    quotas[edge.slot()] = tiles;
    team.add(load[edge.rank()], tiles);
  }

  Divisor tile;
  uint32_t* totals;  // picks of each expert
  uint32_t* quotas;  // of each slot; until the ties are broken, those of splits are in tiles
  uint32_t* fixed;   // tiles on each rank that cannot move
  uint32_t* load;    // all tiles on each rank
  uint32_t* picks;   // on each rank, if a tile is more than a pick; TieBreaker adds the splits'
  Sums* sums;
  uint32_t* peak;  // in tiles, or 0 if nothing could be planned

 private:
  template <class Team>
  LPLB_HOST_DEVICE void clear_sums(const Team& team, const Shape& shape) const {
    team.each(shape.ranks, [&](int rank) { fixed[rank] = picks[rank] = 0; });
    team.each(1, [&](int) { *sums = {}; });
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

// For the caller's result. A copy that the plan leaves unused is not worth its transfer.
LPLB_HOST_DEVICE int expert_to_hold(const Setup& setup, const Copies& copies,
                                    const uint32_t* quotas, int slot) {
  const bool is_unused = setup.fill.target && !quotas[slot] && setup.phy2log[slot] < 0;
  return is_unused ? -1 : copies.expert_in[slot];
}

}  // namespace lplb::balance
