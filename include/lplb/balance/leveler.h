// Placing with a proven bound, for placements in which at least half of each rank's slots are
// empty. For any Team.
//
// The limit is the busiest node's mean load, or what the target allows if that is more. A rank over
// the limit gives its largest expert to the rank with the most room, as far as that room goes. The
// giver may fall below the limit and be filled in its turn, as in Walker's alias method (1977).
// Several rules for choosing the giver run side by side. Of those that meet the limit, the one
// whose busiest rank sends the fewest copies wins, since that decides how long the weights take to
// move.
//
// The first rule always meets it. There a taker is filled to the limit by one giver alone:
//   - While a rank is over the limit, another of its node is under it, since the limit is at least
//     the node's mean.
//   - A giver has more than the limit, so it has enough for any taker. All of that is of its own
//     experts, since a rank that has taken is at the limit, and never gives.
//   - So a taker gets at most as many copies as one rank has experts, and its empty slots suffice.
//   - Each step brings one more rank to the limit for good, so the steps end.
//
// Invariant: no taker goes over the limit.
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
        stock_(arena.take<Stock>(c_.shape.ranks)),
        ranks_(arena.take<Rank<uint64_t>>(kRules * c_.shape.ranks)),
        sent_(arena.take<uint32_t>(kRules * c_.shape.ranks)),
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
      if (sums.peak <= kMostShortPeak)
        try_rule<uint32_t>(part, rule, limit);
      else
        try_rule<uint64_t>(part, rule, limit);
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
  // A key is an amount of tiles, with a slot's or a rank's number below it. So one maximum finds
  // both. Keys have 32 bits up to this peak, and else 64, which a GPU compares more slowly.
  static constexpr uint32_t kMostShortPeak = ~0u / kMaxSlots;

  struct alignas(16) Sums {
    uint32_t high_picks, low_picks;  // in two halves, neither of which can wrap
    uint32_t tiles, peak, node_mean, lacks_slots;
  };

  // A rank before any rule.
  struct Stock {
    uint32_t load, held_slots, empty_slot;
  };

  template <class Key>
  struct Rank {
    Key giver_key;        // its priority and its number; 0 unless it is over the limit
    Key room_key;         // its room and its next empty slot; 0 unless it can take
    int32_t excess;       // while it is over the limit
    uint32_t empty_slot;  // its first
  };

  template <class Team>
  LPLB_HOST_DEVICE void take_stock(const Team& team) const {
    const Shape& shape = c_.shape;
    const bool is_one_node = fill_.per_node.value() == uint32_t(shape.ranks);
    team.each(1, [&](int) { *sums_ = {}, *least_cost_ = ~0u; });
    team.each(shape.ranks, [&](int rank) {
      stock_[rank] = {0, 0, kNoSlot};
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
      if (is_empty) return void(team.lower(stock_[rank].empty_slot, slot));
      high += picks >> 16, low += picks & 0xffff, all += tiles;
      team.add(stock_[rank].load, tiles), team.add(stock_[rank].held_slots, 1);
      if (!is_one_node) team.add(on_node_[fill_.per_node.floor(rank)], tiles);
    });
    team.add_all(sums_->high_picks, high), team.add_all(sums_->low_picks, low);
    team.add_all(sums_->tiles, all);
    team.sync();
    uint32_t peak = 0, node_mean = 0;
    team.each(shape.ranks, [&](int index) {
      const uint32_t on_node = is_one_node ? sums_->tiles : on_node_[index];
      peak = max(peak, stock_[index].load);
      node_mean = max(node_mean, fill_.per_node.ceil(on_node & kMaxCount));
      if (2 * stock_[index].held_slots > shape.per_rank.value()) team.raise(sums_->lacks_slots, 1);
    });
    team.raise_all(sums_->peak, peak), team.raise_all(sums_->node_mean, node_mean);
    team.sync();
  }

  template <class Key>
  LPLB_HOST_DEVICE static Key room_key(int32_t room, uint32_t slot) {
    return (room > 0) & (slot != kNoSlot) ? Key(room) * kMaxSlots + slot : 0;
  }

  template <class Key, class Team>
  LPLB_HOST_DEVICE void try_rule(const Team& team, int rule, uint32_t limit) const {
    auto* const ranks = reinterpret_cast<Rank<Key>*>(ranks_ + rule * c_.shape.ranks);
    uint32_t* const sent = sent_ + rule * c_.shape.ranks;
    team.each(c_.shape.ranks, [&](int rank) {
      const Stock stock = stock_[rank];
      const int32_t excess = stock.load - limit;
      const Key giver_key = excess > 0 ? Key(excess) * kMaxRanks + rank : 0;
      ranks[rank] = {giver_key, room_key<Key>(-excess, stock.empty_slot), excess, stock.empty_slot};
      sent[rank] = 0;
    });
    team.sync();
    // The giver is the fullest rank. Under the other rules, each copy that a rank has sent counts
    // as a sixteenth or a quarter of the limit, so a busy sender is done while large rooms are
    // left.
    const uint32_t per_copy = rule == kOneGiver ? 0 : limit / (rule == 1 ? 16 : 4);
    const auto level = [&](auto each_rank) {
      return level_node<Key>(team, each_rank, rule, per_copy);
    };
    constexpr int kMostInRegisters = sizeof(Key) == 4 ? 4 : 0;  // ranks, for each member
    const int per_node = fill_.per_node.value();
    LPLB_ROLLED
    for (int first = 0; first < c_.shape.ranks; first += per_node)
      if (!team.template with_own<kMostInRegisters>(ranks + first, per_node, level)) return;
    uint32_t most = 0, all = 0;
    team.each(c_.shape.ranks, [&](int rank) { most = max(most, sent[rank]), all += sent[rank]; });
    team.maxima(most), team.sums(all);
    team.once([&] { team.lower(*least_cost_, (most * 2 * kMaxSlots + all) * kRuleKeys + rule); });
  }

  // An empty slot's link is the next empty one, until it gets a copy. Then it is the slot that it
  // copies, plus kMaxSlots + 1.
  template <class Key, class Team, class EachRank>
  LPLB_HOST_DEVICE bool level_node(const Team& team, EachRank each_rank, int rule,
                                   uint32_t per_copy) const {
    const int per_rank = c_.shape.per_rank.value();
    uint32_t *const tiles = tiles_ + rule * c_.shape.slots, *const sent =
                                                                sent_ + rule * c_.shape.ranks;
    uint16_t* const links = links_ + rule * c_.shape.slots;
    LPLB_ROLLED
    while (true) {
      // Choose the giver and the taker.
      Key giving = 0, taking = 0;
      each_rank([&](const Rank<Key>& rank) {
        giving = max(giving, rank.giver_key), taking = max(taking, rank.room_key);
      });
      giving = team.greatest(giving), taking = team.greatest(taking);
      if (!giving || !taking) return !giving;

      // Copy the giver's largest expert, and under the first rule more until the room is filled.
      const uint32_t giver = giving % kMaxRanks, first_slot = giver * per_rank;
      uint32_t room = taking / kMaxSlots, target = taking % kMaxSlots;
      do {
        const uint32_t next_target = links[target];
        const Key largest = team.greatest_of(per_rank, [&](int place) {
          return Key(tiles[first_slot + place]) * kMaxSlots + first_slot + place;
        });
        const uint32_t source = largest % kMaxSlots, held = largest / kMaxSlots;
        const uint32_t copied = min(held, room);
        team.sync();
        team.once([&] {
          tiles[source] = held - copied, tiles[target] = copied;
          links[target] = kNoSlot + 1 + source;
          team.add(sent[giver], 1);
        });
        team.sync();
        room -= copied, target = next_target;
      } while (rule == kOneGiver && room);

      // A priority that would overflow gets no more for its copies. It stays above the excess.
      const int32_t moved = taking / kMaxSlots - room;
      const Key lowered = giving - Key(moved) * kMaxRanks, raised = Key(per_copy) * kMaxRanks;
      const Key still_giving = lowered + (giving < ~Key(0) / 2 ? raised : 0);
      const Key still_taking = room_key<Key>(room, target);
      each_rank([&](Rank<Key>& rank) {
        // No branch: one that only the giver's lane takes would cost more than this work.
        const bool gives = rank.giver_key == giving;
        rank.excess -= gives ? moved : 0;
        const Key as_giver = rank.excess > 0 ? still_giving : 0;
        const Key as_taker = room_key<Key>(-rank.excess, rank.empty_slot);
        rank.giver_key = gives ? as_giver : rank.giver_key;
        rank.room_key = gives ? as_taker : rank.room_key == taking ? still_taking : rank.room_key;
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
  Stock* const stock_;
  Rank<uint64_t>* const ranks_;  // of each rule; short keys use the start of that rule's memory
  uint32_t* const sent_;         // the copies that each rule's ranks have sent
  uint32_t* const on_node_;
  uint32_t* const tiles_;  // of each rule's slots
  uint16_t* const links_;  // the same
};

}  // namespace lplb::balance
