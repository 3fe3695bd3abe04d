// Placing with a proven bound, for placements in which at least half of each rank's slots are empty.
// For any Team.
//
// The limit is the busiest node's mean load, or what the target allows if that is more. A rank over
// the limit gives its largest expert to the rank with the most room, as far as that room goes. The
// giver may fall below the limit and be filled in its turn, as in Walker's alias method (1977).
// Several rules for choosing the giver run side by side. Of those that meet the limit, the one whose
// busiest rank sends the fewest copies wins, since that decides how long the weights take to move.
//
// The first rule always meets it. There a taker is filled to the limit by one giver alone:
//   - While a rank is over the limit, another of its node is under it, since the limit is at least
//     the node's mean.
//   - A giver has more than the limit, so it has enough for any taker. All of that is of its own
//     experts, since a rank that has taken is at the limit, and never gives.
//   - So a taker gets at most as many copies as one rank has experts, and its empty slots suffice.
//   - Each step brings one more rank to the limit for good, so the steps end.
// Invariant: a rank's excess is its load less the limit, and no taker's becomes positive.
#pragma once

#include "lplb/balance/plan.h"

namespace lplb::balance {

// The peak that is good enough, for `load` tiles in all.
LPLB_HOST_DEVICE uint32_t wanted_peak(const Fill& fill, uint32_t load, int ranks) {
  return min<uint64_t>(uint64_t(load / ranks) * fill.target >> Fill::kTargetBits, +kMaxCount);
}

// The next empty slot on the same rank, or kMaxSlots.
LPLB_HOST_DEVICE uint32_t empty_slot_after(const Copies& copies, int slot) {
  const int end = (copies.shape.rank_of(slot) + 1) * copies.shape.per_rank.value();
  LPLB_ROLLED
  while (++slot < end)
    if (copies.expert_in[slot] < 0) return slot;
  return kMaxSlots;
}

class Leveler {
 public:
  LPLB_HOST_DEVICE Leveler(Arena& arena, const Setup& setup, const Copies& copies, const Plan& plan)
      : c_(copies),
        p_(plan),
        fill_(setup.fill),
        sums_(arena.take<Sums>(1)),
        least_cost_(arena.take<uint32_t>(1)),
        ranks_(arena.take<Rank>((kRules + 1) * c_.shape.ranks)),
        on_node_(arena.take<uint32_t>(c_.shape.ranks)),
        tiles_(arena.take<uint32_t>(kRules * c_.shape.slots)),
        links_(arena.take<uint16_t>(kRules * c_.shape.slots)) {}

  // Returns false, and changes nothing, unless the bound applies. Else it does what Placer::run()
  // does. Begins after a barrier, and ends with one.
  template <class Team>
  LPLB_HOST_DEVICE bool run(const Team& team) const {
    if (c_.shape.slots < 2 * c_.shape.experts) return false;
    take_stock(team);
    const Sums sums = *sums_;
    const uint64_t picks = (uint64_t(sums.high_picks) << 16) + sums.low_picks;
    if (sums.lacks_slots || picks > kMaxCount) return team.sync(), false;
    const uint32_t limit = max(sums.node_mean, wanted_peak(fill_, sums.tiles, c_.shape.ranks));
    if (picks < fill_.min_picks || sums.peak <= limit) return team.sync(), true;

    team.each_in_parts(kRules, [&](const auto& part, int rule) {
      try_rule(part, rule, limit, sums.peak);
      return false;  // so that all rules are tried
    });
    team.sync();
    // No plan can beat the node's mean, unless experts that were split before can leave the node.
    const bool is_optimal = limit == sums.node_mean && !c_.sizes->splits;
    const int winner = *least_cost_ % kRuleKeys;
    team.each(c_.shape.slots, [&](int slot) { adopt(winner, slot, is_optimal); });
    team.each(1, [&](int) { *p_.peak = is_optimal ? limit : 0; });
    team.sync();
    return true;
  }

 private:
  static constexpr int kRules = 3, kRuleKeys = 4, kOneGiver = 0;
  static constexpr uint32_t kNoSlot = kMaxSlots;
  // A giver's key is its priority, and below that its rank. Loads are scaled down to fit.
  static constexpr int kScaledLoadBits = 18;
  static constexpr uint32_t kMostPriority = ~0u / kMaxRanks;

  struct alignas(16) Sums {
    uint32_t high_picks, low_picks;  // in two halves, neither of which can wrap
    uint32_t tiles, peak, node_mean, lacks_slots;
  };

  struct alignas(16) Rank {
    int32_t excess;       // in the stock, the whole load
    uint32_t empty_slot;  // its next, or kNoSlot
    uint32_t sent;        // copies; in the stock, the slots that hold an expert
    uint32_t index;
  };

  // The state before any rule, in the place after the last one's.
  template <class Team>
  LPLB_HOST_DEVICE void take_stock(const Team& team) const {
    const Shape& shape = c_.shape;
    const bool is_one_node = fill_.per_node.value() == uint32_t(shape.ranks);
    Rank* const stock = ranks_ + kRules * shape.ranks;
    team.each(1, [&](int) { *sums_ = {}, *least_cost_ = ~0u; });
    team.each(shape.ranks, [&](uint32_t rank) {
      stock[rank] = {0, kNoSlot, 0, rank};
      on_node_[rank] = 0;
    });
    team.sync();
    uint32_t high = 0, low = 0, all = 0;
    team.each(shape.slots, [&](int slot) {
      const int rank = shape.rank_of(slot);
      const uint32_t picks = p_.quotas[slot], tiles = p_.tile.ceil(picks);
      const bool is_empty = c_.expert_in[slot] < 0;
      const uint32_t link = is_empty ? empty_slot_after(c_, slot) : 0;
      for (int at = slot; at < kRules * shape.slots; at += shape.slots)
        tiles_[at] = tiles, links_[at] = link;
      if (is_empty) return void(team.lower(stock[rank].empty_slot, slot));
      high += picks >> 16, low += picks & 0xffff, all += tiles;
      team.add(stock[rank].excess, tiles), team.add(stock[rank].sent, 1);
      if (!is_one_node) team.add(on_node_[fill_.per_node.floor(rank)], tiles);
    });
    team.add_all(sums_->high_picks, high), team.add_all(sums_->low_picks, low);
    team.add_all(sums_->tiles, all);
    team.sync();
    uint32_t peak = 0, node_mean = 0;
    team.each(shape.ranks, [&](int index) {
      const uint32_t on_node = is_one_node ? sums_->tiles : on_node_[index];
      peak = max<uint32_t>(peak, stock[index].excess);
      node_mean = max(node_mean, fill_.per_node.ceil(on_node & kMaxCount));
      if (2 * stock[index].sent > shape.per_rank.value()) team.raise(sums_->lacks_slots, 1);
    });
    team.raise_all(sums_->peak, peak), team.raise_all(sums_->node_mean, node_mean);
    team.sync();
  }

  template <class Team>
  LPLB_HOST_DEVICE void try_rule(const Team& team, int rule, uint32_t limit, uint32_t peak) const {
    Rank* const ranks = ranks_ + rule * c_.shape.ranks;
    team.each(c_.shape.ranks, [&](int index) {
      const Rank stock = ranks_[kRules * c_.shape.ranks + index];
      ranks[index] = {stock.excess - int32_t(limit), stock.empty_slot, 0, stock.index};
    });
    team.sync();
    // The giver is the fullest rank. Under the other rules, each copy that a rank has sent counts
    // as a sixteenth or a quarter of the limit, so a busy sender is done while large rooms are left.
    const int shift = max(bit_width(peak) - kScaledLoadBits, 0);
    const uint32_t per_copy = rule == kOneGiver ? 0 : limit >> shift >> (rule == 1 ? 4 : 2);
    Cost cost{};
    const auto level = [&](auto each_rank) {
      return level_node(team, each_rank, rule, {shift, per_copy}, cost);
    };
    const int per_node = fill_.per_node.value();
    LPLB_ROLLED
    for (int first = 0; first < c_.shape.ranks; first += per_node)
      if (!team.template with_own<4>(ranks + first, per_node, level)) return;
    team.maxima(cost.most_sent);
    const uint32_t key = (cost.most_sent * 2 * kMaxSlots + cost.copies) * kRuleKeys + rule;
    team.once([&] { team.lower(*least_cost_, key); });
  }

  struct Priority {
    int shift;
    uint32_t per_copy;
  };
  struct Cost {
    uint32_t most_sent, copies;
  };

  // An empty slot's link is the next empty one, until it gets a copy. Then it is the slot that it
  // copies, plus kMaxSlots + 1.
  template <class Team, class EachRank>
  LPLB_HOST_DEVICE bool level_node(const Team& team, EachRank each_rank, int rule,
                                   Priority priority, Cost& cost) const {
    const int per_rank = c_.shape.per_rank.value();
    uint32_t* const tiles = tiles_ + rule * c_.shape.slots;
    uint16_t* const links = links_ + rule * c_.shape.slots;
    const auto room_of = [](const Rank& rank) -> uint32_t {
      return rank.empty_slot == kNoSlot ? 0 : max(-rank.excess, 0);
    };
    LPLB_ROLLED
    while (true) {
      // Choose the giver and the taker.
      uint32_t giver_key = 0, most_room = 0;
      each_rank([&](const Rank& rank) {
        const uint32_t urgency = (rank.excess >> priority.shift) + 1 + rank.sent * priority.per_copy;
        const uint32_t key = min(urgency, +kMostPriority) * kMaxRanks + rank.index;
        giver_key = max(giver_key, rank.excess > 0 ? key : 0);
        most_room = max(most_room, room_of(rank));
      });
      team.maxima(giver_key, most_room);
      if (!giver_key || !most_room) return !giver_key;
      uint32_t first_target = 0;
      each_rank([&](const Rank& rank) {
        first_target = max(first_target, room_of(rank) == most_room ? rank.empty_slot : 0);
      });
      team.maxima(first_target);

      // Copy the giver's largest expert, and under the first rule more until the room is filled.
      const uint32_t giver = giver_key % kMaxRanks;
      uint32_t* const own = tiles + giver * per_rank;
      uint32_t room = most_room, target = first_target, copies = 0;
      do {
        const uint32_t next_target = links[target];
        const auto [most, at] = team.greatest_with_index(per_rank, own);
        const uint32_t moved = min(most, room);
        team.once([&, most = most, at = at] {
          own[at] = most - moved, tiles[target] = moved;
          links[target] = kNoSlot + 1 + giver * per_rank + at;
        });
        team.sync();
        room -= moved, target = next_target, ++copies;
      } while (rule == kOneGiver && room);

      const int32_t moved = most_room - room;
      cost.copies += copies;
      each_rank([&](Rank& rank) {
        if (rank.excess > 0 && rank.index == giver) {
          rank.excess -= moved, rank.sent += copies;
          cost.most_sent = max(cost.most_sent, rank.sent);
        } else if (rank.excess < 0 && rank.empty_slot == first_target) {
          rank.excess += moved, rank.empty_slot = target;
        }
      });
    }
  }

  // A rank that holds the expert already needs no copy to take its tiles.
  LPLB_HOST_DEVICE void adopt(int rule, int slot, bool adopts_quota) const {
    const int at = rule * c_.shape.slots + slot, source = links_[at] - int(kNoSlot + 1);
    if (adopts_quota) p_.quotas[slot] = tiles_[at];
    if (source < 0) return;
    const int expert = c_.expert_in[source];
    if (!c_.shares(expert, c_.shape.rank_of(slot))) c_.expert_in[slot] = expert;
  }

  const Copies c_;
  const Plan p_;
  const Fill fill_;
  Sums* const sums_;
  uint32_t* const least_cost_;  // of a rule: the busiest sender's copies, all copies, its number
  Rank* const ranks_;  // of each rule, and then the stock
  uint32_t* const on_node_;
  uint32_t* const tiles_;  // of each rule's slots
  uint16_t* const links_;  // the same
};

}  // namespace lplb::balance
