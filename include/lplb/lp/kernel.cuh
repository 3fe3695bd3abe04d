// The kernel of linprog and solve_lp: a block takes one program at a time, and stops when that is
// decided. solver.h has the method.
//
// A program has as much in shared memory as fits, and the rest in a workspace. One whose normal
// matrix is there too has a cluster, whose other blocks help with that matrix. Between barriers, an
// entry of a vector is one thread's. The barriers are those of BlockTeam's reductions and of
// BlockNormalEquations, and one after each program.
#pragma once

#include "lplb/common/block_team.cuh"
#include "lplb/common/launch.cuh"
#include "lplb/dense/normal_equations.cuh"
#include "lplb/lp/launch.h"
#include "lplb/lp/solver.h"

namespace lplb::lp {

using dense::Size;

template <class T, Size kSize>
struct BlockArrays {
  using Normal = dense::BlockNormalEquations<T, kSize>;
  static constexpr int kMostReduced = 5;  // values in one reduction

  LPLB_HOST_DEVICE BlockArrays(Arena& shared, Arena& global, const Batch& batch)
      : team(shared, kMostReduced),
        normal(shared, global, batch.rows(), batch.columns),
        state(kSize == Size::kLarge ? global : shared, scratch_over_staging(shared, batch),
              batch.rows(), batch.columns) {}

  // The scratch holds nothing while the normal equations are factored.
  LPLB_HOST_DEVICE static Scratch<T> scratch_over_staging(Arena& shared, const Batch& batch) {
    const Scratch<T> scratch(shared, batch.rows(), batch.columns);
    shared.end_sharing();
    return scratch;
  }

  const BlockTeam team;
  const Normal normal;
  State<T> state;
};

template <class T>
struct Params {
  Batch batch;
  Options<T> options;
  Workspace workspace;
};

// On one multiprocessor. This leaves a thread 128 registers.
constexpr int kSmallBlocksAtOnce = 4;

constexpr int blocks_at_once(Size size) { return size == Size::kSmall ? kSmallBlocksAtOnce : 1; }

template <class T, Size kSize>
__global__ void __launch_bounds__(most_threads(kSize), blocks_at_once(kSize))
    lp_kernel(const __grid_constant__ Params<T> params) {
  const Workspace& workspace = params.workspace;
  const int blocks = kSize == Size::kLarge ? Cluster::blocks() : 1, first = blockIdx.x / blocks;
  Arena shared(&shared_memory()), global(workspace.memory + first * workspace.bytes);
  BlockArrays<T, kSize> arrays(shared, global, params.batch);
  wait_for_previous_kernel();
  if constexpr (kSize == Size::kLarge)
    if (Cluster::own_block() > 0) return arrays.normal.help(arrays.state.weights);
  for (int64_t index = first; index < params.batch.count; index += workspace.blocks) {
    if (!is_open<T>(params.batch, index)) continue;
    solve(arrays.team, arrays.normal, arrays.state, params.batch, params.options, index);
    __syncthreads();
  }
  if (blocks > 1) arrays.normal.dismiss_helpers();
}

// Calls `use<size>(footprint)` for the first kernel that the batch fits.
template <class T, Size kSize = Size::kSmall, class Use>
auto with_kernel(const Batch& batch, const Device& device, Use use) {
  const Footprint footprint = footprint_of<BlockArrays<T, kSize>>(batch);
  if constexpr (kSize != Size::kLarge) {
    constexpr int kSmallRows = 32, kSmallColumns = 256;
    const bool has_threads = kSize == Size::kSmall
                                 ? batch.rows() <= kSmallRows && batch.columns <= kSmallColumns
                                 : batch.rows() <= most_threads(kSize);
    if (!has_threads || !device.fits(footprint.small))
      return with_kernel<T, Size(int(kSize) + 1)>(batch, device, use);
  }
  return use.template operator()<kSize>(footprint);
}

template <class T>
Workspace workspace_for(const Batch& batch, const Device& device) {
  return with_kernel<T>(batch, device, [&]<Size>(Footprint footprint) {
    return footprint.large ? footprint.in_global_memory(batch.count, device)
                           : Workspace{0, batch.count};
  });
}

template <class T>
cudaError_t launch(const Batch& batch, const Options<T>& options, Workspace workspace,
                   const Device& device, cudaStream_t stream) {
  return with_kernel<T>(batch, device, [&]<Size kSize>(Footprint footprint) {
    const int rows = batch.rows(), variables = rows + batch.columns;
    Grid grid{workspace.blocks, most_threads(kSize), size_t(footprint.small)};
    if constexpr (kSize == Size::kLarge) {
      grid.cluster_blocks =
          BlockArrays<T, kSize>::Normal::cluster_blocks(rows, workspace.blocks, device);
      grid.blocks *= grid.cluster_blocks;
    } else if constexpr (kSize != Size::kWide) {
      // A warp for each 8 rows of a product with A, and a thread for each variable or two.
      const int warps =
          max(ceil_div(rows, 8), ceil_div(variables, kSize == Size::kSmall ? 64 : 32));
      // With half of a medium block's threads, two fit a multiprocessor's registers.
      const bool is_halved = kSize == Size::kMedium && rows <= 64 && variables <= 128;
      grid.threads = min(kWarpSize * warps, grid.threads / (is_halved ? 2 : 1));
    }
    return lplb::launch<lp_kernel<T, kSize>>(grid, device, stream,
                                             Params<T>{batch, options, workspace});
  });
}

}  // namespace lplb::lp
