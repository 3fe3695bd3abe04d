// Adds up the ranks' counts, for the plan and for assigning. For both devices.
#pragma once

#include "lplb/balance/inputs.h"
#include "lplb/common/require.h"

namespace lplb::balance {

// Adds every `step`-th row of an expert's counts, from `row` on, to its total. Those of lower ranks
// are also added to `earlier`.
template <class Team>
LPLB_HOST_DEVICE void add_counts(const Team& team, const DispatchArguments& arguments, int expert,
                                 int row, int step, uint32_t* totals, uint32_t* earlier) {
  const CountsByRank& by_rank = arguments.by_rank;
  const int own_row = arguments.rank - by_rank.first_rank;
  uint32_t total = !by_rank.rows && !row, before = 0;
  by_rank.counts.visit([&](auto* counts) {
    constexpr int kInFlight = 64 / sizeof(*counts);
    LPLB_ROLLED
    for (; row < by_rank.rows; row += kInFlight * step) {
      for (int k = 0; k < kInFlight; ++k) {
        const int at = row + k * step;
        const uint32_t count =
            as_count(at < by_rank.rows ? counts[at * by_rank.stride + expert] : 0);
        total += count;
        before += at < own_row ? count : 0;
      }
    }
  });
  team.add(totals[expert], total);
  team.add(earlier[expert], before);
}

// Ranks with different setups would send picks to slots that hold other experts.
LPLB_HOST_DEVICE void check_signature(const DispatchArguments& arguments, int row) {
  const CountsByRank& by_rank = arguments.by_rank;
  const int experts = arguments.setup.shape.experts;
  if (by_rank.stride == experts) return;
  require(by_rank.counts[row * by_rank.stride + experts] == by_rank.counts[experts],
          "Balancer: the ranks that exchange counts differ in phy2log or in their options");
}

}  // namespace lplb::balance
