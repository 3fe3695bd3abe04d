// The launcher of the kernel for general linear programs, for float and double. One launch solves a
// whole batch.
#pragma once

#include <cuda_runtime_api.h>

#include "lplb/common/workspace.h"
#include "lplb/lp/problem.h"

namespace lplb::lp {

template <class T>
Workspace workspace_for(const Batch<T>& batch, const Device& device);

template <class T>
cudaError_t launch(const Batch<T>& batch, Workspace workspace, const Device& device,
                   cudaStream_t stream);

}  // namespace lplb::lp
