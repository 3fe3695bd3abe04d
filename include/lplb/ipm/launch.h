// Launchers of solve_ipm's kernels. Each does all iterations of a batch in one launch.
#pragma once

#include <cuda_runtime_api.h>

#include "lplb/common/workspace.h"
#include "lplb/ipm/problem.h"

namespace lplb::ipm {

// For an index into kBuckets. It returns kTooLittleShared if the bucket does not fit the GPU.
template <int kIndex>
cudaError_t launch_bucket(const Batch<float>& batch, const Device& device, cudaStream_t stream);

Workspace large_workspace(const Batch<float>& batch, const Device& device);
cudaError_t launch_large(const Batch<float>& batch, Workspace workspace, const Device& device,
                         cudaStream_t stream);

}  // namespace lplb::ipm
