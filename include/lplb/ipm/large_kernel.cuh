// The kernel for problems that are too large for every bucket that fits the GPU.
//
// A cluster of blocks takes one problem after another. Its first block tries SparseSolver, which
// needs no room for A, and so still works in shared memory. For any other A it runs the Solver that
// the CPU has too, with A and the normal matrix in a workspace in global memory. The cluster's
// other blocks help with the tiles of the normal matrix, and do nothing else.
//
// The two solvers use the same shared memory, so a barrier comes before and after each.
#pragma once

#include "lplb/common/block_team.cuh"
#include "lplb/dense/normal_equations.cuh"
#include "lplb/ipm/solver.h"
#include "lplb/ipm/sparse_solver.cuh"

namespace lplb::ipm {

struct LargeArrays {
  using Normal = dense::BlockNormalEquations<float, dense::Size::kLarge>;

  LPLB_HOST_DEVICE LargeArrays(Arena& shared, Arena& large, int nc, int nv)
      : team(shared),
        normal(shared, large, nc, nv),
        vectors(shared, large, scratch_over_staging(shared, nv), nc, nv) {}

  // Without this overlap, the largest size would not fit the 99 KiB of a desktop GPU's block.
  LPLB_HOST_DEVICE static float* scratch_over_staging(Arena& shared, int nv) {
    float* const scratch = shared.take<float>(nv);
    shared.end_sharing();
    return scratch;
  }

  const BlockTeam team;
  const Normal normal;
  const Vectors<float> vectors;
};

struct LargeLayout {
  static constexpr int kThreads = kMaxRows, kSparseRows = 200, kSparseColumns = 320;
  using Sparse = SparseSolver<kThreads, kSparseRows, kSparseColumns>;

  LPLB_HOST_DEVICE static bool may_be_sparse(int nc, int nv) {
    return nc <= kSparseRows && nv <= kSparseColumns;
  }

  Reductions<kThreads> reductions;
  Sparse sparse;
};

struct LargeParams {
  Batch<float> batch;
  Workspace workspace;
  int sparse_bytes;  // 0 if SparseSolver is not to be tried

  __device__ __forceinline__ LargeArrays arrays(int cluster) const {
    Arena shared(&shared_memory()), global(workspace.memory + cluster * workspace.bytes);
    return {shared, global, batch.first.nc, batch.first.nv};
  }
};

// Neither solver is inlined, or the two would push each other's registers into local memory.
__device__ __noinline__ inline void solve_large(const LargeParams& params, int cluster,
                                                int64_t index) {
  const LargeArrays arrays = params.arrays(cluster);
  const Problem<float> problem = params.batch[index];
  Solver(arrays.team, arrays.normal, arrays.vectors, problem).solve();
}

__device__ __noinline__ inline bool solve_sparse(const LargeParams& params, int64_t index) {
  LargeLayout& shared = shared_memory<LargeLayout>();
  return shared.sparse.solve(params.batch[index], shared.reductions, params.sparse_bytes);
}

template <class Layout>
__global__ __launch_bounds__(Layout::kThreads) void large_kernel(
    const __grid_constant__ LargeParams params) {
  const int blocks = Cluster::blocks(), cluster = blockIdx.x / blocks;
  wait_for_previous_kernel();
  if (Cluster::own_block() > 0) {
    const LargeArrays arrays = params.arrays(cluster);
    return arrays.normal.help(arrays.vectors.weights);
  }
  for (int64_t index = cluster; index < params.batch.count; index += params.workspace.blocks) {
    if (!params.sparse_bytes || !solve_sparse(params, index)) {
      __syncthreads();
      solve_large(params, cluster, index);
    }
    __syncthreads();
  }
  if (blocks > 1) params.arrays(cluster).normal.dismiss_helpers();
}

}  // namespace lplb::ipm
