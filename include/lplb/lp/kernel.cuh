// solve_lp's kernel: a block takes one program at a time, and stops when that is decided.
#pragma once

#include "lplb/common/block_team.cuh"
#include "lplb/common/launch.cuh"
#include "lplb/dense/normal_equations.cuh"
#include "lplb/lp/launch.h"
#include "lplb/lp/solver.h"

namespace lplb::lp {

template <class T, bool kSmall, bool kInShared>
struct BlockArrays {
  using Normal = dense::BlockNormalEquations<T, kSmall, kInShared ? 1 : 8>;
  static constexpr int kMostReduced = 6;  // values in one reduction

  LPLB_HOST_DEVICE BlockArrays(Arena& shared, Arena& large, const Program<T>& sizes)
      : team(shared, kMostReduced),
        normal(shared, large, sizes.nc, sizes.nv),
        state(large, sizes.nc, sizes.nv) {}

  const BlockTeam team;
  Normal normal;
  State<T> state;
};

template <class T>
struct Params {
  Batch<T> batch;
  Workspace workspace;
};

// Small programs have a kernel of their own, with constant strides and more registers a thread.
constexpr int kSmallRows = 32, kSmallThreads = 128;

template <class T, bool kSmall, bool kInShared>
__global__ __launch_bounds__(kSmall ? kSmallThreads : kMaxRows, kSmall ? 3 : 1)  //
    void lp_kernel(const __grid_constant__ Params<T> params) {
  using Arrays = BlockArrays<T, kSmall, kInShared>;
  Arena shared(&shared_memory()),
      global(params.workspace.memory + blockIdx.x * params.workspace.bytes);
  Arrays arrays(shared, kInShared ? shared : global, params.batch.programs.first);
  Solver<T, BlockTeam, typename Arrays::Normal> solver(arrays.team, arrays.normal, arrays.state,
                                                       params.batch);
  wait_for_previous_kernel();
  for (int64_t index = blockIdx.x; index < params.batch.programs.count; index += gridDim.x) {
    solver.solve(index);
    __syncthreads();
  }
}

template <bool kSmall, class T>
Footprint footprint(const Batch<T>& batch) {
  return footprint_of<BlockArrays<T, kSmall, true>>(batch.programs.first);
}

template <class T>
Workspace workspace_for(const Batch<T>& batch, int multiprocessors) {
  return footprint<false>(batch).workspace(batch.programs.count, multiprocessors);
}

template <class T>
cudaError_t launch(const Batch<T>& batch, Workspace workspace, cudaStream_t stream) {
  // A thread for each column, and a warp for each tile of the normal matrix, as far as they go.
  const int strips = ceil_div(batch.programs.first.nc, 32);
  const int warps = greatest(strips * (strips + 1), ceil_div(batch.programs.first.nv, 32));
  Grid grid{workspace.blocks, least(32 * warps, kMaxRows), footprint<false>(batch).shared_bytes()};
  const Params<T> params{batch, workspace};
  if (workspace.bytes) return lplb::launch<lp_kernel<T, false, false>>(grid, stream, params);
  if (batch.programs.first.nc > kSmallRows || grid.threads > kSmallThreads)
    return lplb::launch<lp_kernel<T, false, true>>(grid, stream, params);
  grid.shared_bytes = footprint<true>(batch).shared_bytes();
  return lplb::launch<lp_kernel<T, true, true>>(grid, stream, params);
}

}  // namespace lplb::lp
