// Turns a plan in tiles into picks, and looks for a better one with the same peak. For any Team.
//
// Better is fewer copies in use, and then fewer picks on the busier rank. The fewest copies are a
// bin packing, so this is a local search. In each pass, every edge offers the best way to share its
// picks with another holder of its expert, and each rank takes its most urgent offer.
// Invariant: no rank goes over the peak, and an expert has no more tiles than it needs.
#pragma once

#include <cstring>

#include "lplb/balance/plan.h"

namespace lplb::balance {

class TieBreaker {
 public:
  LPLB_HOST_DEVICE TieBreaker(Arena& arena, const Copies& copies, const Plan& plan)
      : c_(copies),
        p_(plan),
        most_urgent_(arena.take<uint32_t>(c_.shape.ranks)),
        offers_(arena.take<Offer>(c_.shape.max_edges())) {}

  // Begins after a barrier, and ends with one.
  template <class Team>
  LPLB_HOST_DEVICE void run(const Team& team) const {
    const Copies::Sizes sizes = *c_.sizes;
    team.each(sizes.splits, [&](int split) { turn_into_picks(team, c_.splits[split]); });
    team.each(c_.shape.ranks, [&](int rank) { most_urgent_[rank] = 0; });
    team.sync();
    LPLB_ROLLED
    for (int pass = 0; pass < kPasses; ++pass) {
      bool offered = false, saved = false;
      team.each(sizes.edges, [&](int at) {
        const Pair pair = pair_at(at, pass);
        const Offer offer = offers_[at] = best_offer(pair, pass);
        if (!offer.urgency) return;
        team.raise(most_urgent_[pair.mine.rank()], offer.urgency);
        team.raise(most_urgent_[pair.other.rank()], offer.urgency);
        offered = true, saved |= offer.urgency & kSavesACopy;
      });
      if (!team.any(offered)) return;
      team.each(sizes.edges, [&](int at) {
        if (offers_[at].urgency) take_if_first(pair_at(at, pass), offers_[at]);
      });
      // A third pass for the picks alone saves the layer less time than it takes.
      if (!team.any(saved) && pass) return;
    }
  }

 private:
  static constexpr int kPasses = 4;
  static constexpr uint32_t kSavesACopy = 1 << 29;

  struct Pair {
    Edge mine, other;
  };
  struct alignas(8) Offer {
    uint32_t urgency;  // 0 for none; no two are equal, and those of a later pass are higher
    uint32_t quota;    // of `mine`
  };

  // The tile that is not full goes to the holder with the most tiles.
  template <class Team>
  LPLB_HOST_DEVICE void turn_into_picks(const Team& team, Split split) const {
    uint32_t padding = -p_.total(split.expert), most = 0;
    Edge busiest = c_.edges[split.begin];
    LPLB_ROLLED
    for (int at = split.begin; at < split.end; ++at) {
      const Edge edge = c_.edges[at];
      const uint32_t picks = p_.quotas[edge.slot()] *= p_.tile.value();
      team.add(p_.picks[edge.rank()], picks);
      padding += picks;
      if (picks && p_.load[edge.rank()] >= most) most = p_.load[edge.rank()], busiest = edge;
    }
    p_.quotas[busiest.slot()] -= padding;
    team.add(p_.picks[busiest.rank()], -padding);
  }

  // The next holder, or in every other pass the one after it. That is every pair of five holders.
  LPLB_HOST_DEVICE Pair pair_at(int at, int pass) const {
    const Edge mine = c_.edges[at];
    const Split split = c_.splits[mine.split()];
    const int other = at + 1 + (pass % 2 && split.holders() > 3);
    return {mine, c_.edges[other < split.end ? other : other - split.holders()]};
  }

  LPLB_HOST_DEVICE Offer best_offer(Pair pair, int pass) const {
    const uint32_t now = p_.quotas[pair.mine.slot()], both = now + p_.quotas[pair.other.slot()];
    // The picks of the two ranks without these copies.
    const uint32_t here = p_.picks[pair.mine.rank()] - now;
    const uint32_t there = p_.picks[pair.other.rank()] - (both - now);
    const uint32_t tiles = p_.tile.ceil(both);
    const uint32_t fit_here = fitting(pair.mine), fit_there = fitting(pair.other);

    uint32_t quota;
    if (fit_here >= tiles || fit_there >= tiles)
      quota = fit_here >= tiles && (fit_there < tiles || here <= there) ? both : 0;
    else
      quota = shared(both, (int64_t(both) + there - here) / 2, fit_here, fit_there);

    const auto busier = [&](uint32_t mine) { return max(here + mine, there + both - mine); };
    const bool saves_a_copy = 0 < now && now < both && (quota == 0 || quota == both);
    if (!saves_a_copy && busier(quota) >= busier(now)) return {};
    // A float's leading bits keep the order of any number of picks.
    const float picks = busier(now);
    uint32_t bits;
    memcpy(&bits, &picks, sizeof bits);
    static_assert(kPasses <= 4 && kMaxSlots == 1 << 12);
    return {uint32_t(pass) << 30 | saves_a_copy * kSavesACopy | bits >> 14 << 12 | pair.mine.slot(),
            quota};
  }

  // The most tiles that a copy may have.
  LPLB_HOST_DEVICE uint32_t fitting(Edge edge) const {
    const uint32_t peak = *p_.peak;
    return p_.tile.ceil(p_.quotas[edge.slot()]) + peak - min(p_.load[edge.rank()], peak);
  }

  // The quota nearest to `wanted` that fits both ranks and needs no further tile.
  LPLB_HOST_DEVICE uint32_t shared(uint32_t both, int64_t wanted, uint32_t fit_here,
                                   uint32_t fit_there) const {
    const uint32_t tile = p_.tile.value(), padding = p_.tile.ceil(both) * tile - both;
    const uint32_t quota =
        min<int64_t>(max<int64_t>(wanted, both - fit_there * tile), fit_here * tile);
    const uint32_t below = (p_.tile.ceil(quota) - 1) * tile, above = below + tile - padding;
    if (quota >= above) return quota;
    return quota - below < above - quota ? below : above;
  }

  LPLB_HOST_DEVICE void take_if_first(Pair pair, Offer offer) const {
    if (most_urgent_[pair.mine.rank()] != offer.urgency ||
        most_urgent_[pair.other.rank()] != offer.urgency)
      return;
    const uint32_t now = p_.quotas[pair.mine.slot()];
    const uint32_t picks = offer.quota - now, tiles = p_.tile.ceil(offer.quota) - p_.tile.ceil(now);
    change(pair.mine, picks, tiles);
    change(pair.other, -picks, -tiles);
  }

  LPLB_HOST_DEVICE void change(Edge edge, uint32_t picks, uint32_t tiles) const {
    p_.quotas[edge.slot()] += picks;
    p_.picks[edge.rank()] += picks, p_.load[edge.rank()] += tiles;
  }

  const Copies c_;
  const Plan p_;
  uint32_t* const most_urgent_;  // of each rank's offers
  Offer* const offers_;          // of each edge
};

}  // namespace lplb::balance
