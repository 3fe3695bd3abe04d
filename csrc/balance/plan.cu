#include <algorithm>

#include "lplb/balance/launch.h"
#include "lplb/balance/plan_kernel.cuh"

cudaError_t lplb::balance::launch(const PlanArguments& arguments, cudaStream_t stream) {
  constexpr int kMaxThreads = 1024;
  const int threads =
      std::clamp(round_up(arguments.setup.shape.slots, 32), kPlanningThreads, kMaxThreads);
  LaidOut<PlanArguments> params{arguments};
  const size_t bytes = params.lay_out<BatchPlanner>();
  return lplb::launch<plan_kernel<kMaxThreads>>({arguments.batch, threads, bytes}, stream, params);
}
