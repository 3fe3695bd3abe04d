// Solves one positive semidefinite system that lies in global memory, by blocked Cholesky.
#pragma once

#include "lplb/common/reduce.cuh"
#include "lplb/dense/pivot.h"
#include "lplb/dense/tiled_product.cuh"

namespace lplb::dense {

// Lives in shared memory. Every thread of the block calls each function. `h` holds the lower
// triangle in rows 0 to n - 1, and the right-hand side as row n.
template <int kThreads, int kMaxSize>
class TiledCholesky {
 public:
  static constexpr int kBlock = 32;
  static_assert(kMaxSize < kThreads && kMaxSize % kBlock == 0, "a thread takes a row");

  // Overwrites the triangle with its factor, and substitutes forward on the way. Ends with a
  // barrier.
  __device__ __forceinline__ void factor(float* h, int stride, int n,
                                         TiledProduct<kThreads>& product) {
    const float diagonal = threadIdx.x < n ? h[threadIdx.x * (stride + 1)] : 0.f;
    for (int k0 = 0; k0 < n; k0 += kBlock) {
      const int width = min(kBlock, n - k0), below = k0 + width;
      if (warp_id() == k0 / kBlock) factor_block(h + k0 * stride + k0, stride, k0, width, diagonal);
      __syncthreads();
      if (below + threadIdx.x <= n)
        substitute_row(h + (below + threadIdx.x) * stride + k0, k0, width);
      __syncthreads();
      if (below == n) break;
      float* const trailing = h + below * stride + below;
      const auto panel = [=](int i, int k) { return trailing[i * stride + k - kBlock]; };
      product.lower(n + 1 - below, kBlock, panel, panel,
                    [=](int i, int j, float sum) { trailing[i * stride + j] -= sum; });
    }
  }

  // For a new right-hand side. Ends with a barrier.
  __device__ __forceinline__ void substitute_forward(float* h, int stride, int n) {
    const int i = threadIdx.x;
    float rest = i < n ? h[n * stride + i] : 0.f;
    for (int k0 = 0; k0 < n; k0 += kBlock)
      substitute_block<true>(rest, k0,
                             [&](int k) { return k < i && i < n ? h[i * stride + k] : 0.f; });
    if (i < n) h[n * stride + i] = solution_[i];
    __syncthreads();
  }

  // Ends with a barrier, after which solution() holds.
  __device__ __forceinline__ void substitute_back(const float* h, int stride, int n) {
    const int j = threadIdx.x;
    float rest = j < n ? h[n * stride + j] : 0.f;
    for (int k0 = round_up(n, kBlock) - kBlock; k0 >= 0; k0 -= kBlock)
      substitute_block<false>(rest, k0,
                              [&](int k) { return j < k && k < n ? h[k * stride + j] : 0.f; });
  }

  __device__ __forceinline__ const float* solution() const { return solution_; }

 private:
  __device__ __forceinline__ void factor_block(float* block, int stride, int k0, int width,
                                               float diagonal) {
    const int i = lane_id();
    float row[kBlock];
#pragma unroll
    for (int j = 0; j < kBlock; ++j) row[j] = j <= i && i < width ? block[i * stride + j] : 0.f;
#pragma unroll
    for (int k = 0; k < kBlock; ++k) {
      const float root =
          __shfl_sync(kFullWarp, inverse_root_of(row[k], kPivotTolerance<float> * diagonal), k);
      if (i == k) inverse_root_[k0 + k] = root;
      columns_[k][i] = row[k] *= root;
      if (k < i && i < width) block[i * stride + k] = row[k];
      __syncwarp();
#pragma unroll
      for (int j = k + 1; j < kBlock; ++j) row[j] = fmaf(-row[k], columns_[k][j], row[j]);
    }
  }

  __device__ __forceinline__ void substitute_row(float* row, int k0, int width) const {
    float values[kBlock];
#pragma unroll
    for (int k = 0; k < kBlock; ++k) values[k] = k < width ? row[k] : 0.f;
#pragma unroll
    for (int k = 0; k < kBlock; ++k) {
      values[k] *= inverse_root_[k0 + k];
#pragma unroll
      for (int j = k + 1; j < kBlock; ++j) values[j] = fmaf(-values[k], columns_[k][j], values[j]);
    }
#pragma unroll
    for (int k = 0; k < kBlock; ++k)
      if (k < width) row[k] = values[k];
  }

  // One warp finds the unknowns from k0 on, and then every thread takes them from the `rest` of its
  // equation. `coefficient(k)` is that of unknown k there, and 0 on the diagonal.
  template <bool kForward, class Coefficient>
  __device__ __forceinline__ void substitute_block(float& rest, int k0, Coefficient coefficient) {
    float factors[kBlock];
#pragma unroll
    for (int k = 0; k < kBlock; ++k) factors[k] = coefficient(k0 + k);
    if (warp_id() == k0 / kBlock) {
      const float root = inverse_root_[threadIdx.x];
#pragma unroll
      for (int done = 0; done < kBlock - 1; ++done) {
        const int k = kForward ? done : kBlock - 1 - done;
        rest = fmaf(-factors[k], __shfl_sync(kFullWarp, rest * root, k), rest);
      }
      solution_[threadIdx.x] = rest * root;
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kBlock; ++k) rest = fmaf(-factors[k], solution_[k0 + k], rest);
  }

  alignas(16) float columns_[kBlock][kBlock];
  alignas(16) float solution_[kMaxSize];
  alignas(16) float inverse_root_[kMaxSize];
};

}  // namespace lplb::dense
