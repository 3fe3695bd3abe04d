// Adds up the ranks' counts, for the plan and for assigning. For both devices.
#pragma once

#include "lplb/balance/inputs.h"
#include "lplb/common/require.h"

namespace lplb::balance {

// One member's share of an expert's counts: the rows from `row` up to `end`.
struct ColumnSum {
  static constexpr int kRowsAtOnce = 8;

  // `load(row, left, counts)` gets kRowsAtOnce of them, with 0 for all but the first `left`.
  template <class Load>
  LPLB_HOST_DEVICE void add(const DispatchArguments& arguments, Load load) {
    const int own_row = arguments.rank - arguments.by_rank.first_rank;
    LPLB_ROLLED
    for (; row < end; row += kRowsAtOnce) {
      uint32_t counts[kRowsAtOnce];
      load(row, end - row, counts);
      const int lower_ranks = own_row - row;
      for (int k = 0; k < kRowsAtOnce; ++k) {
        total += counts[k];
        if (k < lower_ranks) earlier += counts[k];
      }
    }
  }

  LPLB_HOST_DEVICE void add(const DispatchArguments& arguments) {
    const int stride = arguments.by_rank.stride;
    arguments.by_rank.counts.visit([&](auto* given) {
      add(arguments, [&](int first, int left, uint32_t* counts) {
        auto* next = given + (first * stride + expert);
        for (int k = 0; k < kRowsAtOnce; ++k, next += stride)
          counts[k] = as_count(k < left ? *next : 0);
      });
    });
  }

  int expert, row, end;
  uint32_t total = 0, earlier = 0;  // the second of lower ranks only
};

// Ranks with different setups would send picks to slots that hold other experts.
LPLB_HOST_DEVICE void compare_checksums(uint32_t one, uint32_t other) {
  require(one == other,
          "Balancer: the ranks that exchange counts differ in phy2log or in their options");
}

LPLB_HOST_DEVICE void compare_checksum(const DispatchArguments& arguments, int row) {
  const CountsByRank& by_rank = arguments.by_rank;
  const int experts = arguments.setup.shape.experts;
  if (by_rank.stride == experts) return;
  compare_checksums(by_rank.counts[row * by_rank.stride + experts], by_rank.counts[experts]);
}

}  // namespace lplb::balance
