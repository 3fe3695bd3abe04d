// The kernel for problems that fit shared memory: one block a problem.
#pragma once

#include "lplb/common/launch.cuh"
#include "lplb/ipm/affine_scaling.cuh"
#include "lplb/ipm/buckets.h"
#include "lplb/ipm/dense_system.cuh"
#include "lplb/ipm/launch.h"
#include "lplb/ipm/sparse_system.cuh"

namespace lplb::ipm {

template <int NC, int NV>
struct BucketLayout {
  // A warp for each 8 pivots, and room for 128 registers a thread.
  static constexpr int kThreads = NC <= 32 ? 128 : NC <= 64 ? 256 : 4 * NC;
  static constexpr int kBlocks = 512 / kThreads;
  using Sparse = SparseSystem<kThreads, NC, NV, NC>;
  using Dense = DenseSystem<kThreads, NC, NV>;

  union {
    typename Sparse::Shared sparse;
    typename Dense::Shared dense;
  };
  Reductions<kThreads> reductions;
};

template <class Layout>
__global__ __launch_bounds__(Layout::kThreads,
                             Layout::kBlocks) void bucket_kernel(const Batch<float> batch) {
  Layout& shared = shared_memory<Layout>();
  const Problem<float> problem = batch[blockIdx.x];
  wait_for_previous_kernel();
  typename Layout::Sparse sparse(shared.sparse);
  if (sparse.load(problem)) return affine_scaling(sparse, problem, shared.reductions);
  __syncthreads();
  typename Layout::Dense dense(shared.dense, problem);
  affine_scaling(dense, problem, shared.reductions);
}

template <int kIndex>
cudaError_t launch_bucket(const Batch<float>& batch, cudaStream_t stream) {
  constexpr Bucket kBucket = kBuckets[kIndex];
  using Layout = BucketLayout<kBucket.nc, kBucket.nv>;
  return launch<bucket_kernel<Layout>>({batch.count, Layout::kThreads, sizeof(Layout)}, stream,
                                       batch);
}

}  // namespace lplb::ipm
