// Adds up the ranks' counts, for the plan and for assigning. For both devices.
#pragma once

#include "lplb/balance/inputs.h"
#include "lplb/common/require.h"

namespace lplb::balance {

// One member's share of an expert's counts: every `step`-th row, from `row` on.
struct ColumnSum {
  // `load(row, counts)` gets kRows of them at once, and 0 for rows past the last.
  template <int kRows, class Load>
  LPLB_HOST_DEVICE void add(const DispatchArguments& arguments, Load load) {
    const int own_row = arguments.rank - arguments.by_rank.first_rank;
    LPLB_ROLLED
    for (; row < arguments.by_rank.rows; row += kRows * step) {
      uint32_t counts[kRows];
      load(row, counts);
      for (int k = 0; k < kRows; ++k)
        total += counts[k], earlier += row + k * step < own_row ? counts[k] : 0;
    }
  }

  LPLB_HOST_DEVICE void add(const DispatchArguments& arguments) {
    const CountsByRank& by_rank = arguments.by_rank;
    total = !by_rank.rows && !row;
    by_rank.counts.visit([&](auto* given) {
      constexpr int kRows = 64 / sizeof(*given);
      add<kRows>(arguments, [&](int at, uint32_t* counts) {
        for (int k = 0; k < kRows; ++k, at += step)
          counts[k] = as_count(at < by_rank.rows ? given[at * by_rank.stride + expert] : 0);
      });
    });
  }

  int expert, row, step;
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
