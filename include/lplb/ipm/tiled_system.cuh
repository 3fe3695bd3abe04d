// The System of affine_scaling() for any A within the limits. A stays in global memory, and the
// normal matrix goes to a workspace.
#pragma once

#include "lplb/dense/block_cholesky.cuh"
#include "lplb/dense/tiled_product.cuh"
#include "lplb/ipm/launch.h"
#include "lplb/ipm/rule.h"

namespace lplb::ipm {

template <int kThreads>
class TiledSystem {
 public:
  static constexpr int kColumns = ceil_div(kMaxColumns, kThreads);

  static_assert(kMaxRows <= kThreads, "a thread takes a row");

  struct Shared {
    dense::TiledProduct<kThreads> product;
    alignas(16) float solver[dense::BlockCholesky<float>::scratch_size(kMaxRows)];
    float y[kMaxRows];
    float weight[kColumns * kThreads];
  };

  __device__ __forceinline__ TiledSystem(Shared& shared, const Problem<float>& problem,
                                         float* workspace)
      : s_(shared), problem_(problem), normal_{workspace, tiled_stride(problem.nc), 1} {}

  __device__ __forceinline__ void step(const float (&x)[kColumns], float (&step)[kColumns],
                                       bool refine) {
    const int nc = problem_.nc, nv = problem_.nv;
#pragma unroll
    for (int k = 0; k < kColumns; ++k) s_.weight[column(k)] = x[k] * x[k];
    __syncthreads();
    // With c as row nc, that row of the product is the right-hand side.
    const auto entry = [&](int i, int j) { return (i < nc ? problem_.a + i * nv : problem_.c)[j]; };
    s_.product.lower(
        nc + 1, nv, entry, [&](int i, int j) { return entry(i, j) * s_.weight[j]; },
        [&](int i, int j, float v) {
          if (i < nc) normal_(i, j) = i == j ? v + kRidge<float> : v;
          if (i == nc && j < nc) s_.y[j] = v;
        });
    const dense::BlockCholesky<float> solver(normal_, nc, s_.solver);
    solver.factor(dense::kPivotTolerance<float>, s_.product);

    float cost[kColumns];
#pragma unroll
    for (int k = 0; k < kColumns; ++k) cost[k] = column(k) < nv ? problem_.c[column(k)] : 0.f;
#pragma unroll 1
    for (;; refine = false) {
      solver.solve(MatrixView<float>{s_.y, 1, 0});
      float weighted[kColumns];
#pragma unroll
      for (int k = 0; k < kColumns; ++k) {
        if (column(k) < nv) cost[k] -= column_times_solution(column(k));
        step[k] = x[k] * cost[k], weighted[k] = x[k] * step[k];
      }
      if (!refine) break;
      multiply(weighted, [&](int i, float sum) { s_.y[i] = sum; });
      __syncthreads();
    }
  }

  __device__ __forceinline__ float residual(const float (&x)[kColumns]) {
    float largest = 0.f;
    multiply(x, [&](int i, float sum) { largest = max_magnitude(largest, sum - problem_.b[i]); });
    return largest;
  }

 private:
  __device__ __forceinline__ static int column(int k) { return threadIdx.x + k * kThreads; }

  __device__ __forceinline__ float column_times_solution(int j) const {
    float sum = 0.f;
#pragma unroll 16
    for (int i = 0; i < problem_.nc; ++i) sum += s_.y[i] * problem_.a[i * problem_.nv + j];
    return sum;
  }

  // Each thread gives its part of v; after a barrier, some thread calls `take(i, (A v)[i])`.
  template <class Take>
  __device__ __forceinline__ void multiply(const float (&mine)[kColumns], Take take) {
#pragma unroll
    for (int k = 0; k < kColumns; ++k) s_.weight[column(k)] = mine[k];
    __syncthreads();
    for (int i = warp_id(); i < problem_.nc; i += kThreads / 32) {
      float sum = 0.f;
#pragma unroll 8
      for (int j = lane_id(); j < problem_.nv; j += 32)
        sum += problem_.a[i * problem_.nv + j] * s_.weight[j];
      sum = warp_sum(sum);
      if (lane_id() == 0) take(i, sum);
    }
  }

  Shared& s_;
  const Problem<float>& problem_;
  const MatrixView<float> normal_;
};

}  // namespace lplb::ipm
