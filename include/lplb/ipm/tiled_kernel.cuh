// The kernel for problems past the last bucket.
#pragma once

#include "lplb/common/launch.cuh"
#include "lplb/ipm/affine_scaling.cuh"
#include "lplb/ipm/sparse_system.cuh"
#include "lplb/ipm/tiled_system.cuh"

namespace lplb::ipm {

struct TiledLayout {
  // A balancing LP needs no room for A itself, so one of these sizes still fits shared memory.
  static constexpr int kSparseRows = 200, kSparseColumns = 320, kSparseRanks = 160;
  static constexpr int kThreads = 4 * kSparseRanks;
  using Sparse = SparseSystem<kThreads, kSparseRows, kSparseColumns, kSparseRanks>;
  using Tiled = TiledSystem<kThreads>;

  union {
    Sparse::Shared sparse;
    Tiled::Shared tiled;
  };
  Reductions<kThreads> reductions;
};

struct TiledParams {
  Batch<float> batch;
  float* workspace;
};

// Not inlined: its registers would push the sparse path's into local memory.
template <class Layout>
__device__ __noinline__ void solve_tiled(Problem<float> problem, float* workspace) {
  Layout& shared = shared_memory<Layout>();
  typename Layout::Tiled tiled(shared.tiled, problem, workspace);
  affine_scaling(tiled, problem, shared.reductions);
}

template <class Layout>
__global__ __launch_bounds__(Layout::kThreads) void tiled_kernel(const TiledParams params) {
  Layout& shared = shared_memory<Layout>();
  wait_for_previous_kernel();
  for (int64_t index = blockIdx.x; index < params.batch.count; index += gridDim.x) {
    const Problem<float> problem = params.batch[index];
    typename Layout::Sparse sparse(shared.sparse);
    if (problem.nc <= Layout::kSparseRows && problem.nv <= Layout::kSparseColumns &&
        sparse.load(problem)) {
      affine_scaling(sparse, problem, shared.reductions);
    } else {
      __syncthreads();
      solve_tiled<Layout>(problem, params.workspace + blockIdx.x * tiled_workspace(problem.nc));
    }
    __syncthreads();
  }
}

}  // namespace lplb::ipm
