// Placing: the plan for a placement in, experts for its empty slots out. For any Team.
//
// Leveler does it where its bound applies. With fewer empty slots, this searches for a low limit.
// An "attempt" has a limit. Among the ranks over it, the copy with the most tiles gives as many as
// it can to the rank with the most room and an empty slot. The giver may fall below the limit and
// be filled in its turn, as in the alias method. Several attempts run side by side, the lowest
// limit that is met wins, and further rounds narrow the gap below it. Nodes are placed one after
// another, with one limit.
// Invariant: each copy is made for a rank that is over a limit which the winner then meets, and
// that limit is below the peak without them.
#pragma once

#include "lplb/balance/leveler.h"

namespace lplb::balance {

class Placer {
 public:
  static constexpr int kMostAttempts = 8;

  LPLB_HOST_DEVICE Placer(Arena& arena, const Setup& setup, const Copies& copies, const Plan& plan)
      : c_(copies),
        p_(plan),
        fill_(setup.fill),
        leveler_(arena.lend([&] { return Leveler(arena, setup, copies, plan); })),
        attempts_(c_.shape.slots > kMaxSlots / 2 ? kMostAttempts / 2 : kMostAttempts),
        sums_(arena.take<Sums>(1)),
        on_node_(arena.take<uint32_t>(c_.shape.ranks)),
        next_empty_(arena.take<uint16_t>(c_.shape.slots)),
        keys_(arena.take<uint32_t>((attempts_ + 1) * c_.shape.slots)),
        ranks_(arena.take<Rank>((attempts_ + 1) * c_.shape.ranks)) {}

  // Changes copies.expert_in, so the index must be built again. It leaves plan.peak at 0, unless it
  // has also set the best quotas. Begins after a barrier, and ends with one.
  template <class Team>
  LPLB_HOST_DEVICE void run(const Team& team) const {
    team.each(1, [&](int) { *p_.peak = 0; });
    if (leveler_.run(team)) return;
    take_stock(team);
    if (sums_->picks < fill_.min_picks) return;
    const uint32_t wanted = wanted_peak(fill_, sums_->all, c_.shape.ranks);
    uint32_t low = max(sums_->node_mean, wanted), high = sums_->peak;
    LPLB_ROLLED
    for (int round = 0; round < kRounds && low < high; ++round) {
      uint32_t& winner = sums_->winners[round];
      team.each_in_parts(attempts_, [&](const auto& part, int attempt) {
        const bool meets = try_limit(part, attempt, limit_of(attempt, round, low, high));
        if (meets) part.once([&] { part.lower(winner, attempt); });
        return meets;
      });
      team.sync();
      const int best = min<uint32_t>(winner, attempts_);
      const uint32_t met = best < attempts_ ? limit_of(best, round, low, high) : high;
      if (best < attempts_) team.each(c_.shape.slots, [&](int slot) { adopt(best, slot); });
      team.sync();
      if (best > 0) low = limit_of(best - 1, round, low, high) + 1;
      high = met;
      if (high - min(low, high) <= low / kNearEnough) break;
    }
  }

 private:
  static constexpr int kRounds = 3;
  static constexpr uint32_t kNearEnough = 256;  // a further round would gain less than this part
  // Loads are in units of a power of two tiles. A "key" holds one above the number of a slot.
  static constexpr int kLoadBits = 19;
  static constexpr uint32_t kNoSlot = kMaxSlots;
  static_assert(((1ull << kLoadBits) + kMaxSlots) * kMaxSlots < 1ull << 32);

  struct Sums {
    uint32_t picks, most_tiles, all, peak, node_mean;
    uint32_t winners[kRounds];
  };

  struct alignas(16) Rank {
    uint32_t gift, room;  // keys; 0 unless it can give, or take
    uint32_t load;        // in an attempt, less the limit
    uint32_t empty_slot;
  };

  // The state before any attempt, in the place after the last one's.
  template <class Team>
  LPLB_HOST_DEVICE void take_stock(const Team& team) const {
    const Shape& shape = c_.shape;
    Rank* const ranks = ranks_of(attempts_);
    team.each(1, [&](int) { *sums_ = {0, 0, 0, 0, 0, {~0u, ~0u, ~0u}}; });
    team.each(shape.ranks, [&](int rank) { ranks[rank] = {0, 0, 0, kNoSlot}, on_node_[rank] = 0; });
    team.sync();
    uint32_t most = 0;
    team.each(shape.ranks, [&](int rank) { most = max(most, p_.load[rank]); });
    team.raise_all(sums_->most_tiles, most);
    team.sync();
    const int shift = max(bit_width(sums_->most_tiles) - kLoadBits, 0);
    uint32_t picks = 0;
    team.each(shape.slots, [&](int slot) {
      picks += p_.quotas[slot];
      const uint32_t tiles = p_.tile.ceil(p_.quotas[slot]);
      const uint32_t units = min((tiles + (1u << shift) - 1) >> shift, 1u << kLoadBits);
      Rank& rank = ranks[shape.rank_of(slot)];
      team.raise(rank.gift, keys_of(attempts_)[slot] = units * kMaxSlots + slot);
      team.add(rank.load, units);
      next_empty_[slot] = c_.expert_in[slot] < 0 ? empty_slot_after(c_, slot) : 0;
      if (c_.expert_in[slot] < 0) team.lower(rank.empty_slot, slot);
    });
    team.add_all(sums_->picks, picks);
    team.sync();
    uint32_t all = 0, peak = 0, node_mean = 0;
    team.each(shape.ranks, [&](int rank) {
      all += ranks[rank].load, peak = max(peak, ranks[rank].load);
      team.add(on_node_[fill_.per_node.floor(rank)], ranks[rank].load);
    });
    team.add_all(sums_->all, all), team.raise_all(sums_->peak, peak);
    team.sync();
    team.each(shape.ranks, [&](int node) {
      node_mean = max(node_mean, fill_.per_node.ceil(on_node_[node] & kMaxCount));
    });
    team.raise_all(sums_->node_mean, node_mean);
    team.sync();
  }

  // From `low` to below `high`. The first round crowds them near `low`, which is mostly met.
  LPLB_HOST_DEVICE uint32_t limit_of(int attempt, int round, uint32_t low, uint32_t high) const {
    const int halvings = (attempts_ - attempt) * 3 / 2;
    if (round == 0) return low + (attempt ? (high - low) >> halvings : 0);
    return low + (high - low) * attempt / attempts_;
  }

  template <class Team>
  LPLB_HOST_DEVICE bool try_limit(const Team& team, int attempt, uint32_t limit) const {
    uint32_t* const keys = keys_of(attempt);
    Rank* const ranks = ranks_of(attempt);
    team.each(c_.shape.slots, [&](int slot) { keys[slot] = keys_of(attempts_)[slot]; });
    team.each(c_.shape.ranks, [&](int index) {
      Rank rank = ranks_of(attempts_)[index];
      rank.load -= limit;
      ranks[index] = rank;
    });
    team.sync();
    const int per_node = fill_.per_node.value();
    const auto settle = [&](auto each_rank) { return settle_node(team, each_rank, keys); };
    LPLB_ROLLED
    for (int first = 0; first < c_.shape.ranks; first += per_node)
      if (!team.with_own(ranks + first, per_node, settle)) return false;
    return true;
  }

  // Makes one copy a turn. The empty slot's key becomes the number of the slot that it copies.
  template <class Team, class EachRank>
  LPLB_HOST_DEVICE bool settle_node(const Team& team, EachRank each_rank, uint32_t* keys) const {
    uint32_t gift = 0, room = 0;
    const auto bid = [&](Rank& rank) {
      const int excess = rank.load;
      rank.gift = excess > 0 ? rank.gift : 0;
      rank.room =
          excess < 0 && rank.empty_slot != kNoSlot ? rank.empty_slot - rank.load * kMaxSlots : 0;
      gift = max(gift, rank.gift), room = max(room, rank.room);
    };
    each_rank(bid);
    LPLB_ROLLED
    while (team.maxima(gift, room), gift && room) {
      const uint32_t given = gift, taken = room, from = gift % kMaxSlots, to = room % kMaxSlots;
      const uint32_t from_others =
          c_.sizes->splits ? relieve_other_holders(team, each_rank, keys, given, taken) : 0;
      const uint32_t units = min(gift / kMaxSlots, room / kMaxSlots - from_others);
      const uint32_t rest = gift - units * kMaxSlots;
      const int per_rank = c_.shape.per_rank.value();
      const uint32_t* const givers_keys = keys + c_.shape.rank_of(from) * per_rank;
      const uint32_t next_empty = next_empty_[to];
      const uint32_t top = team.greatest_of(
          per_rank, [&](int i) { return givers_keys[i] == given ? rest : givers_keys[i]; });
      team.sync();
      team.once([&] { keys[from] = rest, keys[to] = from; });
      gift = room = 0;
      each_rank([&](Rank& rank) {
        if (rank.gift == given) rank.load -= units, rank.gift = top;
        if (rank.room == taken) rank.load += units + from_others, rank.empty_slot = next_empty;
        bid(rank);
      });
    }
    return !gift;
  }

  // One copy of an expert that is split already serves all of its holders. So what the giver does
  // not need of the taker's room goes to the others that are over the limit. Returns those units.
  template <class Team, class EachRank>
  LPLB_HOST_DEVICE uint32_t relieve_other_holders(const Team& team, EachRank each_rank,
                                                  uint32_t* keys, uint32_t given,
                                                  uint32_t taken) const {
    const int from = given % kMaxSlots, expert = c_.expert_in[from];
    if (expert < 0 || c_.experts[expert].split() < 0) return 0;
    const int per_rank = c_.shape.per_rank.value();
    // Only ranks that are over the limit have a gift, and that names one of their slots.
    const auto is_giver_with = [&](const Rank& rank, int slot) {
      return rank.gift && c_.shape.rank_of(rank.gift % kMaxSlots) == c_.shape.rank_of(slot);
    };
    const auto need_of = [&](int slot) {
      uint32_t excess = 0;
      each_rank([&](Rank& rank) { excess = is_giver_with(rank, slot) ? rank.load : excess; });
      team.maxima(excess);
      return min(excess, keys[slot] / kMaxSlots);
    };
    const uint32_t room = taken / kMaxSlots, spare = room - min(need_of(from), room);
    const Split split = c_.splits[c_.experts[expert].split()];
    uint32_t moved = 0;
    LPLB_ROLLED
    for (int at = split.begin; at < split.end && moved < spare; ++at) {
      const int slot = c_.edges[at].slot();
      const uint32_t units = slot == from ? 0 : min(need_of(slot), spare - moved);
      team.sync();
      team.once([&] { keys[slot] -= units * kMaxSlots; });
      team.sync();
      const uint32_t* const holders_keys = keys + c_.edges[at].rank() * per_rank;
      const uint32_t top = team.greatest_of(per_rank, [&](int i) { return holders_keys[i]; });
      each_rank([&](Rank& rank) {
        if (units && is_giver_with(rank, slot)) rank.load -= units, rank.gift = top;
      });
      moved += units;
    }
    return moved;
  }

  // A rank that holds the expert already needs no copy to take its tiles.
  LPLB_HOST_DEVICE void adopt(int attempt, int slot) const {
    if (!next_empty_[slot]) return;
    const int source = keys_of(attempt)[slot] % kMaxSlots;
    const int expert = next_empty_[source] ? -1 : c_.expert_in[source];
    c_.expert_in[slot] = expert < 0 || c_.shares(expert, c_.shape.rank_of(slot)) ? -1 : expert;
  }

  LPLB_HOST_DEVICE uint32_t* keys_of(int attempt) const { return keys_ + attempt * c_.shape.slots; }
  LPLB_HOST_DEVICE Rank* ranks_of(int attempt) const { return ranks_ + attempt * c_.shape.ranks; }

  const Copies c_;
  const Plan p_;
  const Fill fill_;
  const Leveler leveler_;
  const int attempts_;  // as many as shared memory holds
  Sums* const sums_;
  uint32_t* const on_node_;
  uint16_t* const next_empty_;  // on the same rank; 0 for a slot that was not empty
  uint32_t* const keys_;        // of each attempt's slots: the units that they have left
  Rank* const ranks_;
};

}  // namespace lplb::balance
