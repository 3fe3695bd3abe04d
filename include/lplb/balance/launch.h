// Launchers of the balancer's kernels: one launch each, and no workspace.
#pragma once

#include <cuda_runtime_api.h>

#include "lplb/balance/inputs.h"

namespace lplb::balance {

cudaError_t launch(const CountArguments& arguments, cudaStream_t stream);
cudaError_t launch(const PlanArguments& arguments, cudaStream_t stream);
cudaError_t launch(const DispatchArguments& arguments, cudaStream_t stream);

}  // namespace lplb::balance
