// Planning alone: one block for each set of counts, which all its warps index and its first ones
// plan.
#pragma once

#include "lplb/balance/block_planner.cuh"
#include "lplb/common/launch.cuh"

namespace lplb::balance {

struct BatchPlanner : BlockPlanner {
  LPLB_HOST_DEVICE BatchPlanner(Arena& shared, const PlanArguments& arguments)
      : BlockPlanner(shared, arguments.setup) {}
};

template <int kMaxThreads>
__global__ __launch_bounds__(kMaxThreads, 1) void plan_kernel(
    const __grid_constant__ LaidOut<PlanArguments> params) {
  const PlanArguments& arguments = params.arguments;
  const Shape& shape = arguments.setup.shape;
  const BatchPlanner planner = params.arrays<BatchPlanner>();
  const BlockTeam team;
  planner.clear(team);
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();
  team.each(shape.experts, [&](int expert) {
    planner.plan.totals[expert] =
        as_count(arguments.counts[blockIdx.x * arguments.counts_stride + expert]);
  });
  planner.builder.find_holders(team, arguments.setup.phy2log);
  __syncthreads();
  planner.prepare(team);
  __syncthreads();
  if (!PlanningTeam::holds_this_warp()) return;
  planner.run();
  int32_t* const quotas = arguments.quotas + int64_t(blockIdx.x) * shape.slots;
  PlanningTeam().each(shape.slots, [&](int slot) { quotas[slot] = planner.plan.quotas[slot]; });
}

}  // namespace lplb::balance
