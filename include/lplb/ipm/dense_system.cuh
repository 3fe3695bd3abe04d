// The System of affine_scaling() for any A that fits shared memory.
//
// A step has four phases, with a barrier between them:
//   1. Each column's thread publishes its weight, x^2.
//   2. The warps share out the tiles of the normal matrix and its right-hand side (gram.cuh).
//   3. The warps solve that system (gauss_jordan.cuh).
//   4. Each column's thread computes its own reduced cost.
//
// Invariant: A is never written after the constructor.
#pragma once

#include "lplb/dense/gauss_jordan.cuh"
#include "lplb/dense/gram.cuh"
#include "lplb/ipm/problem.h"
#include "lplb/ipm/rule.h"

namespace lplb::ipm {

template <int kThreads, int NC, int NV>
class DenseSystem {
  using SolverShared = dense::GaussJordanShared<NC>;
  static constexpr int kWarps = kThreads / kWarpSize;
  static_assert(NC % 8 == 0 && NV <= kThreads && SolverShared::kWarps <= kWarps);

 public:
  struct Shared {
    // Row nc is c, so that column nc of the Gram matrix is the right-hand side. Zeros pad it.
    alignas(16) float a[NC + 8][NV];
    alignas(16) float weight[NV];  // also the vector that multiply() is given
    float b[NC];
    // The upper triangle. With an odd stride, neither a row nor a column has bank conflicts.
    float normal[NC][NC + 9];
    SolverShared solver;
  };

  // Copies the problem to shared memory. The first barrier of step() makes it visible.
  __device__ __forceinline__ DenseSystem(Shared& shared, const Problem<float>& problem)
      : shared_(shared), nc_(problem.nc), nv_(problem.nv) {
    constexpr int kRows = ceil_div(NC + 8, kWarps), kChunks = ceil_div(NV, kWarpSize);
    float values[kRows][kChunks];  // all loads are in flight before the first store
    const float my_b = threadIdx.x < nc_ ? problem.b[threadIdx.x] : 0.f;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const int i = threadIdx.x / kWarpSize + kWarps * r;
      const float* row = i < nc_ ? problem.a + i * nv_ : problem.c;
#pragma unroll
      for (int q = 0; q < kChunks; ++q)
        values[r][q] =
            i <= nc_ && lane_id() + kWarpSize * q < nv_ ? row[lane_id() + kWarpSize * q] : 0.f;
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r)
#pragma unroll
      for (int q = 0; q < kChunks; ++q) {
        const int i = threadIdx.x / kWarpSize + kWarps * r, j = lane_id() + kWarpSize * q;
        if (i < NC + 8 && j < NV) shared_.a[i][j] = values[r][q];
      }
    if (threadIdx.x < NC) shared_.b[threadIdx.x] = my_b;
  }

  __device__ __forceinline__ float step(float x, bool refine) {
    const int j = threadIdx.x;
    if (j < NV) shared_.weight[j] = x * x;
    __syncthreads();
    // This many tiles at a time give each warp about one job.
    constexpr int kTiles = NC <= 24 ? 1 : NC <= 48 ? 2 : NC <= 64 ? 3 : 4;
    dense::upper_gram<kWarps, kTiles>(
        shared_.a, shared_.weight, nc_, nc_ + 1, nv_,
        [&](int i, int k, float v) { shared_.normal[i][k] = i == k ? v + kRidge<float> : v; });
    __syncthreads();
    const auto rhs = [&](int i) { return shared_.normal[i][nc_]; };
    dense::GaussJordan<NC> solver(shared_.solver, nc_);
    solver.solve([&](int i, int k) { return shared_.normal[min(i, k)][max(i, k)]; }, rhs);
    float cost = j < nv_ ? shared_.a[nc_][j] - column_times_solution(j) : 0.f;
    if (refine && needs_refinement()) {
      multiply(x * x * cost, [&](int i, float sum) { shared_.normal[i][nc_] = sum; });
      __syncthreads();
      solver.solve_again(rhs);
      if (j < nv_) cost -= column_times_solution(j);
    }
    return x * cost;
  }

  __device__ __forceinline__ void advance(float /*length*/) {}

  __device__ __forceinline__ float residual(float x) {
    float largest = 0.f;
    multiply(x, [&](int i, float sum) { largest = max_magnitude(largest, sum - shared_.b[i]); });
    return largest;
  }

 private:
  // Large problems need it, since rounding grows with the rows. So do tiny ones, whose step is
  // mostly what cancellation leaves. In between, x is right to a few parts in 10,000 without it.
  __device__ __forceinline__ bool needs_refinement() const { return NC > 64 || nc_ <= 16; }

  __device__ __forceinline__ float column_times_solution(int j) const {
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < NC; ++i) sums[i % 4] += shared_.solver.solution[i] * shared_.a[i][j];
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  // Thread j gives v[j]; after a barrier, some thread calls `take(i, (A v)[i])` for each row.
  template <class Take>
  __device__ __forceinline__ void multiply(float mine, Take take) {
    if (threadIdx.x < NV) shared_.weight[threadIdx.x] = mine;
    __syncthreads();
    const int part = threadIdx.x % 8;  // eight lanes take a row
#pragma unroll
    for (int i0 = 0; i0 < NC; i0 += kThreads / 8) {
      const int i = i0 + threadIdx.x / 8;
      float sum = 0.f;
#pragma unroll
      for (int j0 = 0; j0 < NV; j0 += 8)
        sum += shared_.a[min(i, NC)][j0 + part] * shared_.weight[j0 + part];
      sum = warp_sum<8>(sum);
      if (i < nc_ && part == 0) take(i, sum);
    }
  }

  Shared& shared_;
  const int nc_, nv_;
};

}  // namespace lplb::ipm
