// The kernel of linprog and solve_lp: a block takes one program at a time, and stops when that is
// decided. solver.h has the method.
//
// A program that fits shared memory has all of its arrays there. Any other has a workspace, and a
// cluster whose other blocks help with the normal matrix. Between barriers, an entry of a vector is
// one thread's. The barriers are those of BlockTeam's reductions and of BlockNormalEquations, and
// one after each program.
#pragma once

#include "lplb/common/block_team.cuh"
#include "lplb/common/launch.cuh"
#include "lplb/dense/normal_equations.cuh"
#include "lplb/lp/launch.h"
#include "lplb/lp/solver.h"

namespace lplb::lp {

template <class T, bool kSmall, bool kInShared>
struct BlockArrays {
  using Normal = dense::BlockNormalEquations<T, kSmall, kInShared>;
  static constexpr int kMostReduced = 5;  // values in one reduction

  LPLB_HOST_DEVICE BlockArrays(Arena& shared, Arena& large, const Batch<T>& batch)
      : team(shared, kMostReduced),
        normal(shared, large, batch.rows(), batch.columns),
        state(shared, large, batch.rows(), batch.columns) {}

  const BlockTeam team;
  Normal normal;
  State<T> state;
};

template <class T>
struct Params {
  Batch<T> batch;
  Workspace workspace;
};

// Small programs have a kernel of their own, with constant strides and several blocks at once.
constexpr int kSmallRows = 32, kSmallColumns = 256, kSmallThreads = 128;

// A normal matrix that fits shared memory has fewer rows, so its threads get more registers.
constexpr int most_threads(bool in_shared) { return in_shared ? 256 : kMaxRows; }

template <class T, bool kSmall, bool kInShared>
__global__ __launch_bounds__(kSmall ? kSmallThreads : most_threads(kInShared),
                             kSmall ? 16 / sizeof(T) : 1)  //
    void lp_kernel(const __grid_constant__ Params<T> params) {
  using Arrays = BlockArrays<T, kSmall, kInShared>;
  const int blocks = kInShared ? 1 : gridDim.x / params.workspace.blocks,
            first = blockIdx.x / blocks;
  Arena shared(&shared_memory()), global(params.workspace.memory + first * params.workspace.bytes);
  Arrays arrays(shared, kInShared ? shared : global, params.batch);
  wait_for_previous_kernel();
  if (blockIdx.x % blocks) return arrays.normal.help(arrays.state.direction.weights);
  for (int64_t index = first; index < params.batch.count; index += params.workspace.blocks) {
    Solver(arrays.team, arrays.normal, arrays.state, params.batch, index).solve();
    __syncthreads();
  }
  arrays.normal.dismiss_helpers();
}

template <bool kSmall, class T>
Footprint footprint(const Batch<T>& batch) {
  return footprint_of<BlockArrays<T, kSmall, true>>(batch);
}

template <class T>
Workspace workspace_for(const Batch<T>& batch, const Device& device) {
  return footprint<false>(batch).workspace(batch.count, device);
}

template <class T>
cudaError_t launch(const Batch<T>& batch, Workspace workspace, const Device& device,
                   cudaStream_t stream) {
  // A thread for each variable, and a warp for each tile of the normal matrix, as far as they go.
  const int rows = batch.rows(), strips = ceil_div(rows, 32);
  const int warps = max(strips * (strips + 1), ceil_div(rows + batch.columns, 32));
  Grid grid{workspace.blocks, min(32 * warps, most_threads(!workspace.bytes)),
            footprint<false>(batch).shared_bytes(device)};
  const Params<T> params{batch, workspace};
  if (workspace.bytes) {
    grid.cluster_blocks =
        BlockArrays<T, false, false>::Normal::cluster_blocks(rows, workspace.blocks, device);
    grid.blocks *= grid.cluster_blocks;
    return lplb::launch<lp_kernel<T, false, false>>(grid, device, stream, params);
  }
  if (rows > kSmallRows || batch.columns > kSmallColumns)
    return lplb::launch<lp_kernel<T, false, true>>(grid, device, stream, params);
  grid.threads =
      min(32 * max(ceil_div(rows, 8), ceil_div(rows + batch.columns, 64)), kSmallThreads);
  grid.shared_bytes = footprint<true>(batch).shared_bytes(device);
  return lplb::launch<lp_kernel<T, true, true>>(grid, device, stream, params);
}

}  // namespace lplb::lp
