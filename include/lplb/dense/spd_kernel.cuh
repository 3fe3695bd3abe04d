// Batched positive definite solves, by Cholesky. A block factors one matrix, and solves for its
// share of the columns: a small batch with many columns would otherwise leave the GPU idle.
//
// The block owns its copy of the matrix, in shared memory or else in its workspace, and its columns
// of X. The first share writes `info`. The copy, the factorization and each substitution end with a
// barrier.
#pragma once

#include "lplb/common/block_team.cuh"
#include "lplb/common/launch.cuh"
#include "lplb/dense/block_cholesky.cuh"
#include "lplb/dense/copy.cuh"
#include "lplb/dense/launch.h"
#include "lplb/dense/register_product.cuh"

namespace lplb::dense {

template <class T>
class SpdSolver {
 public:
  LPLB_HOST_DEVICE static int threads_for(const Systems<T>& systems) {
    return systems.n <= 32 && systems.k <= kFewColumns
               ? 32
               : StripSubstitution<T>::threads_for(systems.n);
  }

  LPLB_HOST_DEVICE SpdSolver(Arena& shared, Arena& large, const SpdSystems<T>& systems)
      : systems_(systems),
        team_(shared),
        substitution_(shared, systems.k > kFewColumns ? threads_for(systems) : 0),
        h_(by_columns(large.take<T>(size_by_columns(systems.n, systems.n)), systems.n)),
        cholesky_(h_, systems.n, shared.take<T>(BlockCholesky<T>::scratch_size(systems.n))),
        vector_{shared.take<T>(systems.n), 1, 0} {}

  __device__ __forceinline__ void solve(int64_t index, int share, int shares) const {
    const int n = systems_.n, t = threadIdx.x;
    copy_matrix<true>(systems_.a[index], h_, n, n);
    cholesky_.factor(T(0), RegisterProduct<T>());
    unsigned from_end = t < n && cholesky_.inverse_root(t) == 0 ? n - t : 0;
    team_.maxima(from_end);
    if (t == 0 && share == 0) systems_.info[index] = from_end ? n - from_end + 1 : 0;
    if (from_end && t < n) cholesky_.inverse_root(t) = NAN;  // and so is every unknown
    __syncthreads();

    const auto b = systems_.b[index];
    const auto x = systems_.x[index];
    if (systems_.k <= kFewColumns) {
      for (int column = 0; column < systems_.k; ++column) {
        if (t < n) vector_(t, 0) = b(t, column);
        __syncthreads();
        cholesky_.solve(vector_);
        if (t < n) x(t, column) = vector_(t, 0);
      }
      return;
    }
    for (int64_t first = 32 * share; first < systems_.k; first += 32 * shares) {
#pragma unroll 1
      for (int pass = 0; pass < 2; ++pass) {
        const auto to = pass ? x.from(0, first).rows_reversed(n) : x.from(0, first);
        const decltype(b) from =
            pass ? decltype(b){to.data, to.row_stride, to.column_stride} : b.from(0, first);
        substitution_.solve(
            cholesky_.triangle(pass),
            [&](int i) { return cholesky_.inverse_root(pass ? n - 1 - i : i); }, from, to, n,
            min<int64_t>(systems_.k - first, 32));
      }
    }
  }

 private:
  const SpdSystems<T>& systems_;
  const BlockTeam team_;
  const StripSubstitution<T> substitution_;
  const MatrixView<T> h_;
  const BlockCholesky<T> cholesky_;
  const MatrixView<T> vector_;
};

template <class T>
struct SpdParams {
  SpdSystems<T> systems;
  Workspace workspace;
  int shares;  // blocks for one system
};

template <class T, bool kInShared>
__global__ __launch_bounds__(kMaxSize) void spd_kernel(
    const __grid_constant__ SpdParams<T> params) {
  Arena shared(&shared_memory()),
      global(params.workspace.memory + blockIdx.x * params.workspace.bytes);
  const SpdSolver<T> solver(shared, kInShared ? shared : global, params.systems);
  wait_for_previous_kernel();
  // With several shares, all jobs have a block of their own.
  for (int64_t index = blockIdx.x / params.shares; index < params.systems.count; index += gridDim.x)
    solver.solve(index, blockIdx.x % params.shares, params.shares);
}

template <class T>
Workspace workspace_for(const SpdSystems<T>& systems, const Device& device) {
  const int64_t shares =
      max<int64_t>(min(ceil_div(systems.k, 32), device.multiprocessors / systems.count), 1);
  return footprint_of<SpdSolver<T>>(systems).workspace(systems.count * shares, device);
}

template <class T>
cudaError_t launch(const SpdSystems<T>& systems, Workspace workspace, const Device& device,
                   cudaStream_t stream) {
  const Grid grid{workspace.blocks, SpdSolver<T>::threads_for(systems),
                  footprint_of<SpdSolver<T>>(systems).shared_bytes(device)};
  const SpdParams<T> params{systems, workspace,
                            int(max<int64_t>(workspace.blocks / systems.count, 1))};
  return workspace.bytes ? lplb::launch<spd_kernel<T, false>>(grid, device, stream, params)
                         : lplb::launch<spd_kernel<T, true>>(grid, device, stream, params);
}

}  // namespace lplb::dense
