// Quotas from counts: one block for each set of counts.
#pragma once

#include "lplb/balance/block_planner.cuh"
#include "lplb/common/launch.cuh"

namespace lplb::balance {

template <int kMaxThreads>
__global__ __launch_bounds__(kMaxThreads, 1) void plan_kernel(const PlanArguments arguments) {
  const Shape shape = arguments.shape;
  Arena shared(&shared_memory());
  const BlockPlanner planner(shared, shape);
  wait_for_previous_kernel();
  planner.begin(arguments.tables);
  planner.team.each(shape.experts, [&](int expert) {
    planner.state.totals[expert] =
        as_count(arguments.counts[blockIdx.x * arguments.counts_stride + expert]);
  });
  planner.split();
  planner.plan([] {});
  int32_t* const quotas = arguments.quotas + int64_t(blockIdx.x) * shape.slots;
  planner.team.each(shape.slots, [&](int slot) {
    quotas[slot] = planner.state.quota(planner.tables.slots[slot]);
  });
}

}  // namespace lplb::balance
