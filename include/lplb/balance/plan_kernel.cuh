// Planning alone: one block for each set of counts, with the steps of block_planner.cuh.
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
  planner.clear();
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();
  planner.team.each(shape.experts, [&](int expert) {
    planner.plan.totals[expert] =
        as_count(arguments.counts[blockIdx.x * arguments.counts_stride + expert]);
  });
  planner.builder.build(planner.team, arguments.setup.phy2log);
  __syncthreads();
  planner.run([] {});
  int32_t* const quotas = arguments.quotas + int64_t(blockIdx.x) * shape.slots;
  planner.team.each(shape.slots, [&](int slot) { quotas[slot] = planner.plan.quotas[slot]; });
}

}  // namespace lplb::balance
