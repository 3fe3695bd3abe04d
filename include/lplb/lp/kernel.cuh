// solve_lp's kernel: a block takes one program at a time, and stops when that is decided.
#pragma once

#include "lplb/common/block_team.cuh"
#include "lplb/common/launch.cuh"
#include "lplb/dense/normal_equations.cuh"
#include "lplb/lp/launch.h"
#include "lplb/lp/solver.h"

namespace lplb::lp {

template <class T, bool kInShared>
struct BlockSolver {
  using Normal = dense::BlockNormalEquations<T, kInShared ? 1 : 8>;
  static constexpr int kMostReduced = 6;  // values in one reduction

  LPLB_HOST_DEVICE BlockSolver(Arena& shared, Arena& large, const Batch<T>& batch)
      : team(shared, kMostReduced),
        normal(shared, large, batch.programs.first.nc, batch.programs.first.nv),
        solver(large, team, normal, batch) {}

  const BlockTeam team;
  Normal normal;
  Solver<T, BlockTeam, Normal> solver;
};

template <class T>
struct Params {
  Batch<T> batch;
  Workspace workspace;
};

template <class T, bool kInShared>
__global__ __launch_bounds__(kMaxRows) void lp_kernel(const __grid_constant__ Params<T> params) {
  Arena shared(&shared_memory()),
      global(params.workspace.memory + blockIdx.x * params.workspace.bytes);
  BlockSolver<T, kInShared> block(shared, kInShared ? shared : global, params.batch);
  wait_for_previous_kernel();
  for (int64_t index = blockIdx.x; index < params.batch.programs.count; index += gridDim.x) {
    block.solver.solve(index);
    __syncthreads();
  }
}

template <class T>
Workspace workspace_for(const Batch<T>& batch, int multiprocessors) {
  return footprint_of<BlockSolver<T, true>>(batch).workspace(batch.programs.count, multiprocessors);
}

template <class T>
cudaError_t launch(const Batch<T>& batch, Workspace workspace, cudaStream_t stream) {
  // A thread for each column, and a warp for each tile of the normal matrix, as far as they go.
  const int strips = ceil_div(batch.programs.first.nc, 32);
  const int warps = greatest(strips * (strips + 1), ceil_div(batch.programs.first.nv, 32));
  const Grid grid{workspace.blocks, least(32 * warps, kMaxRows),
                  footprint_of<BlockSolver<T, true>>(batch).shared_bytes()};
  const Params<T> params{batch, workspace};
  return workspace.bytes ? lplb::launch<lp_kernel<T, false>>(grid, stream, params)
                         : lplb::launch<lp_kernel<T, true>>(grid, stream, params);
}

}  // namespace lplb::lp
