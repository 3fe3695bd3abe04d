#include "lplb/ipm/large_kernel.cuh"
#include "lplb/ipm/launch.h"

namespace lplb::ipm {

Workspace large_workspace(const Batch<float>& batch, const Device& device) {
  return footprint_of<LargeArrays>(batch.first.nc, batch.first.nv)
      .in_global_memory(batch.count, device);
}

cudaError_t launch_large(const Batch<float>& batch, Workspace workspace, const Device& device,
                         cudaStream_t stream) {
  using Layout = LargeLayout;
  const int nc = batch.first.nc, nv = batch.first.nv;
  const int before_sparse = sizeof(Layout) - sizeof(Layout::Sparse);
  LargeParams params{batch, workspace};
  Grid grid{workspace.blocks, Layout::kThreads, size_t(footprint_of<LargeArrays>(nc, nv).small)};
  if (Layout::may_be_sparse(nc, nv) && device.fits(sizeof(Layout))) {
    params.sparse_bytes = min(Layout::Sparse::kMostBytes, device.shared_bytes - before_sparse);
    grid.shared_bytes = max<size_t>(grid.shared_bytes, before_sparse + params.sparse_bytes);
  }
  grid.cluster_blocks = LargeArrays::Normal::cluster_blocks(nc, workspace.blocks, device);
  grid.blocks *= grid.cluster_blocks;
  return launch<large_kernel<Layout>>(grid, device, stream, params);
}

}  // namespace lplb::ipm
