// Assigning: one rank's ids and the quotas in, a slot for each pick out. For both devices.
//
// Each holder of a split first keeps its own picks, as far as its quota allows. All other picks
// stand in one queue, by rank and then by position, and fill what is left of the quotas in order.
// Invariant: a rank's stretch of that queue follows from the counts alone. So all quotas are met,
// and every rank knows what each other one sends it, with no more talk.
#pragma once

#include "lplb/balance/plan.h"

namespace lplb::balance {

// A pick's "ordinal" is the number of this rank's earlier picks of its expert.
// The functions stand in the order of their use. Each needs those before it done for every index.
class Assigner {
 public:
  // `earlier` has each expert's picks on lower ranks.
  LPLB_HOST_DEVICE Assigner(Arena& arena, const DispatchArguments& arguments, const Copies& copies,
                            const uint32_t* quotas, const uint32_t* earlier)
      : a_(arguments),
        c_(copies),
        quotas_(quotas),
        earlier_(earlier),
        shares_(arena.take<Share>(c_.shape.max_splits())),
        kept_(arena.take<uint32_t>(c_.shape.max_edges())),
        queued_(arena.take<uint32_t>(c_.shape.max_edges())),
        arriving_(arena.take<uint32_t>(c_.shape.slots)) {}

  // These three need no quotas yet. `by_rank(rank, expert)` gives a count.
  template <class Counts>
  LPLB_HOST_DEVICE void read_holders_picks(const Counts& by_rank, int at) const {
    const Edge edge = c_.edges[at];
    kept_[at] = by_rank(edge.rank(), c_.splits[edge.split()].expert);
  }

  // For the traffic only, as is the next. `index` is that of `received`.
  template <class Counts>
  LPLB_HOST_DEVICE void read_arriving(const Counts& by_rank, int index) const {
    const int sender = c_.shape.rank_of(index);
    const int expert = c_.expert_in[(a_.rank - sender) * int(c_.shape.per_rank.value()) + index];
    arriving_[index] = expert < 0 ? 0 : by_rank(sender, expert);
  }

  // `place` is that of a slot among this rank's.
  LPLB_HOST_DEVICE void sum_arriving(int place) const {
    const int step = c_.shape.per_rank.value(), end = c_.shape.slots;
    uint32_t sum = 0;
    LPLB_ROLLED
    for (int first = place; first < end; first += kLoadsInFlight * step) {
      uint32_t counts[kLoadsInFlight];
      for (int k = 0, at = first; k < kLoadsInFlight; ++k, at += step)
        counts[k] = at < end ? arriving_[at] : 0;
      for (int k = 0, at = first; k < kLoadsInFlight; ++k, at += step)
        if (at < end) arriving_[at] = sum += counts[k];
    }
  }

  LPLB_HOST_DEVICE void find_share(int index) const {
    const Split split = c_.splits[index];
    Share share{0, earlier_[split.expert], -1};
    uint32_t all_kept = 0, all_queued = 0;
    LPLB_ROLLED
    for (int at = split.begin; at < split.end; ++at) {
      const Edge edge = c_.edges[at];
      const uint32_t quota = quotas_[edge.slot()], kept = min(quota, kept_[at]);
      if (edge.rank() <= a_.rank) share.shift -= kept;
      if (edge.rank() == a_.rank) share.kept = kept, share.own_slot = edge.slot();
      kept_[at] = all_kept += kept, queued_[at] = all_queued += quota - kept;
    }
    shares_[index] = share;
  }

  // A pick that is not split needs no more than this.
  template <class Id>
  LPLB_HOST_DEVICE Expert look_up(Id id) const {
    return c_.look_up(id, a_.shared_experts);
  }

  // Picks that the counts do not have stand at the queue's last place.
  LPLB_HOST_DEVICE int slot_of(int index, uint32_t ordinal) const {
    const Share share = shares_[index];
    if (ordinal < share.kept) return share.own_slot;
    const Split split = c_.splits[index];
    const uint32_t place = min(ordinal + share.shift, queued_[split.end - 1] - 1);
    const auto is_past = [&](int at) { return place < queued_[at]; };
    return c_.edges[first_where(split.begin, split.end - 1, is_past)].slot();
  }

  // `sent` and `received` both have an entry for each index below the number of slots.
  template <class Counts>
  LPLB_HOST_DEVICE void write_sent(const Counts& by_rank, int slot) const {
    const int expert = a_.traffic.phy2log[slot] = expert_to_hold(a_.setup, c_, quotas_, slot);
    const uint32_t before = expert < 0 ? 0 : earlier_[expert];
    const uint32_t count = expert < 0 ? 0 : by_rank(a_.rank, expert);
    a_.traffic.sent[slot] = picks_for(slot, a_.rank, before, before + count);
  }
  LPLB_HOST_DEVICE void write_received(int index) const {
    const int per_rank = c_.shape.per_rank.value(), sender = c_.shape.rank_of(index);
    const uint32_t before = sender ? arriving_[index - per_rank] : 0;
    a_.traffic.received[index] =
        picks_for((a_.rank - sender) * per_rank + index, sender, before, arriving_[index]);
  }

 private:
  static constexpr int kLoadsInFlight = 8;

  // Of one split, for this rank.
  struct Share {
    uint32_t kept;   // the ordinals below this stay on this rank
    uint32_t shift;  // from any other ordinal to its place in the queue
    int own_slot;
  };

  // The sender has the picks from `begin` to `end` of the slot's expert, counted over all ranks.
  LPLB_HOST_DEVICE uint32_t picks_for(int slot, int sender, uint32_t begin, uint32_t end) const {
    if (c_.expert_in[slot] < 0) return 0;
    const Expert expert = c_.experts[c_.expert_in[slot]];
    if (expert.split() < 0) return expert.slot() == slot ? end - begin : 0;
    const Split split = c_.splits[expert.split()];
    const int at = c_.edge_from(split, c_.shape.rank_of(slot)), next = c_.edge_from(split, sender);
    if (c_.edges[at].slot() != slot) return 0;
    const auto before = [&](const uint32_t* sums, int i) {
      return i > split.begin ? sums[i - 1] : 0;
    };
    const bool holds = next < split.end && c_.edges[next].rank() == sender;
    const uint32_t kept_before = before(kept_, next), kept_after = before(kept_, next + holds);
    const uint32_t first = max(begin - kept_before, before(queued_, at));
    const uint32_t last = min(end - kept_after, queued_[at]);
    return (at == next ? kept_after - kept_before : 0) + (last > first ? last - first : 0);
  }

  const DispatchArguments& a_;
  const Copies c_;
  const uint32_t *const quotas_, *const earlier_;
  Share* const shares_;
  // Running sums over each split's edges: of the picks that holders keep, and of those from the
  // queue. At first `kept_` has all of a holder's own picks.
  uint32_t *const kept_, *const queued_;
  uint32_t* const arriving_;  // running sums over the ranks, of each own slot's expert
};

}  // namespace lplb::balance
