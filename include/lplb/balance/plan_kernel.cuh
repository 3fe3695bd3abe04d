// Placing and planning alone: one block for each set of counts, with all arrays in its shared
// memory.
//
// All of its warps get the index. Then the first warps plan and write the results, with a barrier
// of their own. To fill empty slots, the block plans twice: for the given placement, and then for
// Placer's.
#pragma once

#include "lplb/balance/block_planner.cuh"
#include "lplb/common/launch.cuh"

namespace lplb::balance {

template <bool kFills>
class BatchPlanner {
 public:
  LPLB_HOST_DEVICE BatchPlanner(Arena& shared, const PlanArguments& arguments)
      : a_(arguments), planner_(shared, arguments.setup) {}

  __device__ __forceinline__ void run() const {
    const BlockTeam block;
    const Shape& shape = a_.setup.shape;
    PlanningTeam::prepare();
    planner_.plan.clear(block, shape);
    wait_for_previous_kernel();
    let_next_kernel_start();
    const bool has_index = planner_.load_index([&] {
      block.each(shape.experts, [&](int expert) {
        planner_.plan.totals[expert] = as_count(a_.counts[blockIdx.x * a_.counts_stride + expert]);
      });
    });
#pragma unroll 1
    for (bool is_given = true;; is_given = false) {
      planner_.prepare(is_given && has_index, is_given ? a_.setup.phy2log : nullptr);
      if (PlanningTeam::holds_this_warp()) planner_.run();
      if (!kFills || !is_given) break;
      planner_.place();
    }
    if (!PlanningTeam::holds_this_warp()) return;
    int32_t* const results = a_.results + int64_t(blockIdx.x) * shape.slots;
    PlanningTeam().each(shape.slots, [&](int slot) { results[slot] = planner_.result(a_, slot); });
  }

 private:
  const PlanArguments& a_;
  const BlockPlanner<kFills> planner_;
};

template <bool kFills>
__global__ __launch_bounds__(kMaxPlannerThreads, 1) void plan_kernel(
    const __grid_constant__ LaidOut<PlanArguments> params) {
  params.arrays<BatchPlanner<kFills>>().run();
}

template <bool kFills>
cudaError_t launch_plan(const PlanArguments& arguments, const Device& device, cudaStream_t stream) {
  const int threads = threads_for(arguments.setup.shape);
  LaidOut<PlanArguments> params{arguments};
  const size_t bytes = params.lay_out<BatchPlanner<kFills>>();
  return lplb::launch<plan_kernel<kFills>>({arguments.batch, threads, bytes}, device, stream,
                                           params);
}

}  // namespace lplb::balance
