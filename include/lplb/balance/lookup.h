// Looking up: a slot for each pick from a plan that was made ahead, with no count and no exchange.
// For both devices.
//
// The plan is the one for the expected load at the batch's size. Each token has a point between 0
// and 1, and its pick of a split goes to the copy whose share of the quotas holds that point. The
// points step by the golden ratio (Fibonacci hashing; Knuth, TAOCP 6.4), so any run of tokens
// covers the shares evenly.
// Invariant: a slot comes from an edge of the current index, so it holds the pick's expert whatever
// the quotas are. It depends on no other pick's id, nor on the order of a token's picks.
#pragma once

#include "lplb/balance/copies.h"

namespace lplb::balance {

// The batches for which there are plans, by their picks over all ranks: 32, 40, 48, 56, 64, 80, ...
struct BatchSizes {
  static constexpr int kStepBits = 2, kStepsToDouble = 1 << kStepBits;
  static constexpr int kLeastBits = 5, kMostBits = 23;
  static constexpr int kCount = (kMostBits - kLeastBits) * kStepsToDouble + 1;

  static constexpr int64_t at(int index) {
    return int64_t(kStepsToDouble + index % kStepsToDouble)
           << (kLeastBits - kStepBits + index / kStepsToDouble);
  }

  // Rounds up. A plan for too few picks overloads the ranks that it took to have a tile to spare.
  LPLB_HOST_DEVICE static int index_for(int64_t picks) {
    if (picks <= 1 << kLeastBits) return 0;
    const uint32_t below = min<int64_t>(picks, 1 << kMostBits) - 1;
    const int doublings = bit_width(below) - 1 - kLeastBits;
    const int steps = (below >> (kLeastBits - kStepBits + doublings)) - kStepsToDouble;
    return doublings * kStepsToDouble + steps + 1;
  }
};

class Lookup {
 public:
  LPLB_HOST_DEVICE explicit Lookup(const LookupArguments& arguments)
      : a_(arguments), valid_(a_.picks.valid_size()) {
    const Shape& shape = a_.setup.shape;
    const int64_t total = a_.total_picks < 0 ? valid_ * shape.ranks : a_.total_picks;
    row_begin_ = BatchSizes::index_for(total) * (shape.experts + shape.slots);
    if (!a_.statistics.counts) return;
    is_enabled_ = *a_.statistics.enabled;
    counted_rows_ = a_.statistics.rows[0];
  }

  // The expected picks of an expert.
  LPLB_HOST_DEVICE uint32_t count(int expert) const {
    return a_.plans ? as_count(a_.plans[row_begin_ + expert]) : 1;
  }

  // The plan for those counts under the stored index, if there are plans.
  LPLB_HOST_DEVICE const int32_t* quotas() const {
    return a_.plans + row_begin_ + a_.setup.shape.experts;
  }

  // `at` is the pick's position in the batch.
  template <class Id>
  LPLB_HOST_DEVICE int slot_of(const Copies& copies, const uint32_t* quotas, int64_t at,
                               Id id) const {
    const Expert expert = copies.look_up(at < valid_ ? id : -1, a_.shared_experts);
    if (expert.split() < 0) return expert.slot();
    const Split split = copies.splits[expert.split()];
    uint32_t total = 0;
    LPLB_ROLLED
    for (int edge = split.begin; edge < split.end; ++edge)
      total += quotas[copies.edges[edge].slot()];
    uint32_t place = uint64_t(point_of(at)) * total >> 32;
    LPLB_ROLLED
    for (int edge = split.begin;; ++edge) {
      const int slot = copies.edges[edge].slot();
      if (place < quotas[slot] || edge == split.end - 1) return slot;
      place -= quotas[slot];
    }
  }

  // Whether the statistics get this pick.
  LPLB_HOST_DEVICE bool is_counted(int64_t at, int slot) const {
    const int64_t rows = min(max<int64_t>(counted_rows_, 0), a_.picks.rows);
    return is_enabled_ && at < rows * a_.picks.row_size && is_routed(slot, a_.setup.shape.slots);
  }

 private:
  // Fractional parts, times 2^32. The second keeps the ranks' first tokens apart.
  static constexpr uint32_t kGoldenRatio = 0x9e3779b9, kRootOfTwo = 0x6a09e667;

  LPLB_HOST_DEVICE uint32_t point_of(int64_t at) const {
    return a_.per_token.floor(at & kMaxCount) * kGoldenRatio + a_.rank * kRootOfTwo;
  }

  const LookupArguments& a_;
  const int64_t valid_;
  int row_begin_;  // of this batch's size, in the plans
  bool is_enabled_ = false;
  int64_t counted_rows_ = 0;
};

}  // namespace lplb::balance
