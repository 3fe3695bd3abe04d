// Launchers of solve_ipm's kernels. Each does all iterations of a batch in one launch.
#pragma once

#include <cuda_runtime_api.h>

#include "lplb/ipm/problem.h"

namespace lplb::ipm {

template <int kIndex>  // into kBuckets
cudaError_t launch_bucket(const Batch<float>& batch, cudaStream_t stream);

// The tiled kernel's blocks take problems in turn. Each needs tiled_workspace(nc) floats.
cudaError_t launch_tiled(const Batch<float>& batch, int blocks, float* workspace,
                         cudaStream_t stream);

LPLB_HOST_DEVICE int tiled_stride(int nc) { return round_up(nc, 32); }
LPLB_HOST_DEVICE int tiled_workspace(int nc) { return nc * tiled_stride(nc); }

}  // namespace lplb::ipm
