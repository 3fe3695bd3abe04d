// Batched triangular solves, by forward substitution. A block takes one column, or 32, of one
// system at a time.
//
// A, B and X stay in global memory, and a block writes only its own columns of X. Shared memory has
// a tile of A for each warp, and the unknowns that were just found. substitution.cuh has the
// barriers, and a job ends with one.
#pragma once

#include "lplb/common/launch.cuh"
#include "lplb/dense/launch.h"
#include "lplb/dense/substitution.cuh"

namespace lplb::dense {

template <class T>
struct VectorScratch {
  LPLB_HOST_DEVICE VectorScratch(Arena& shared, int threads)
      : solution(shared.take<T>(threads)), tiles(shared.take<T[32][33]>(threads / 32)) {}

  // A `load` for substitute_vector(), by which a warp reads along the rows and then transposes.
  template <class View>
  __device__ __forceinline__ void load_rows(View lower, int n, int j0, T (&row)[32]) const {
    auto& tile = tiles[warp_id()];
    const int i0 = 32 * warp_id(), j = j0 + lane_id();
#pragma unroll
    for (int r = 0; r < 32; ++r) row[r] = j < i0 + r && i0 + r < n ? lower(i0 + r, j) : T(0);
    __syncwarp();
#pragma unroll
    for (int r = 0; r < 32; ++r) tile[r][lane_id()] = row[r];
    __syncwarp();
#pragma unroll
    for (int r = 0; r < 32; ++r) row[r] = tile[lane_id()][r];
  }

  T* solution;
  T (*tiles)[32][33];
};

template <class T>
__global__ __launch_bounds__(kMaxSize) void triangular_vector_kernel(
    const TriangularSystems<T> systems) {
  static_assert(kFewColumns == 2, "the division below is a shift");
  Arena shared(&shared_memory());
  const VectorScratch<T> scratch(shared, blockDim.x);
  const int n = systems.n, i = min(int(threadIdx.x), n - 1), shift = systems.k - 1;
  wait_for_previous_kernel();
  for (int64_t job = blockIdx.x; job < systems.count * systems.k; job += gridDim.x) {
    const int64_t index = job >> shift, column = job & shift;
    const auto a = systems.a[index];
    const T rest = systems.b[index](i, column), diagonal = systems.unit_diagonal ? T(1) : a(i, i);
    const T unknown =
        substitute_vector(n, rest, 1 / diagonal, scratch.solution, [&](int j0, T(&row)[32]) {
          if (a.row_stride == 1 || a.row_stride == -1)
            load_own_row(a, n, j0, row);
          else
            scratch.load_rows(a, n, j0, row);
        });
    if (threadIdx.x < n) systems.x[index](i, column) = unknown;
    __syncthreads();
  }
}

template <class T>
__global__ __launch_bounds__(kMaxSize) void triangular_strip_kernel(
    const TriangularSystems<T> systems) {
  Arena shared(&shared_memory());
  const StripSubstitution<T> substitution(shared, blockDim.x);
  const int64_t tiles = ceil_div(systems.k, 32);
  wait_for_previous_kernel();
  for (int64_t job = blockIdx.x; job < systems.count * tiles; job += gridDim.x) {
    const int64_t index = job / tiles, first = 32 * (job - index * tiles);
    const auto a = systems.a[index];
    substitution.solve(
        a, [&](int i) { return systems.unit_diagonal ? T(1) : 1 / a(i, i); },
        systems.b[index].from(0, first), systems.x[index].from(0, first), systems.n,
        min<int64_t>(systems.k - first, 32));
  }
}

template <class T>
cudaError_t launch(const TriangularSystems<T>& systems, const Device& device, cudaStream_t stream) {
  const int rows = round_up(systems.n, 32);
  const Grid by_vectors{min(systems.count * systems.k, +kMaxBlocks), rows,
                        bytes_of<VectorScratch<T>>(rows)};
  if (systems.k <= kFewColumns && device.fits(by_vectors.shared_bytes))
    return lplb::launch<triangular_vector_kernel<T>>(by_vectors, device, stream, systems);
  const int threads = StripSubstitution<T>::threads_for(systems.n);
  return lplb::launch<triangular_strip_kernel<T>>(
      {min(systems.count * ceil_div(systems.k, 32), kMaxBlocks), threads,
       bytes_of<StripSubstitution<T>>(threads)},
      device, stream, systems);
}

}  // namespace lplb::dense
