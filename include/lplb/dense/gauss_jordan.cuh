// Solves one positive semidefinite system that fits a block's registers.
#pragma once

#include "lplb/common/math.h"
#include "lplb/dense/panel.cuh"

namespace lplb::dense {

// Lives in shared memory. A warp owns 8 columns, so the block needs kMaxSize / 8 warps.
// Gauss-Jordan does more arithmetic than Cholesky, but needs no back substitution, and latency is
// what counts.
template <int kMaxSize>
class GaussJordan {
 public:
  static constexpr int kPanel = 8;
  static constexpr int kWarps = ceil_div(kMaxSize, kPanel);

  // Every thread of the block calls. `entry(i, j)` is asked for i < n and j < round_up(n, 8), and
  // need only be finite for j >= n. Ends with a barrier, after which solution() holds.
  // Sizes below 32 * kMinRows share the code of that size.
  template <int kMinRows = 1, class Entry, class Rhs>
  __device__ __forceinline__ void solve(int n, Entry entry, Rhs rhs) {
    if constexpr (kMinRows < kMaxRows) {
      if (n > 32 * kMinRows) return solve<kMinRows + 1>(n, entry, rhs);
    }
    solve_with<kMinRows>(n, entry, rhs);
  }

  // Zero from n to the next multiple of 32.
  __device__ __forceinline__ const float* solution() const { return solution_; }

  static constexpr int kMaxRows = ceil_div(kMaxSize, 32);  // that one lane holds

 private:
  template <int kRows, class Entry, class Rhs>
  __device__ __forceinline__ void solve_with(int n, Entry entry, Rhs rhs) {
    const int warp = warp_id(), panels = ceil_div(n, kPanel), first_lane = kPanel * warp % 32;
    int row[kRows];  // rotated, so that a warp finds its own pivots in row[0]
    float h[kRows][kPanel + 1], diagonal = 0.f;
    if (warp >= panels) {
      for (int p = 0; p < panels; ++p) barrier();
      return;
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      row[r] = lane_id() + 32 * ((r + warp / 4) % kRows);
#pragma unroll
      for (int j = 0; j < kPanel; ++j) {
        const float value = entry(min(row[r], n - 1), kPanel * warp + j);
        h[r][j] = row[r] < n ? value : 0.f;
        if (r == 0 && lane_id() == first_lane + j) diagonal = h[r][j];
      }
      h[r][kPanel] = warp == 0 && row[r] < n ? rhs(row[r]) : 0.f;
    }

    for (int p = 0; p < warp; ++p) {
      barrier();
      subtract_panel(columns_[p % 2], warp, row, h);
    }

    // The right-hand side passes from each panel's warp to the next through solution_.
    if (warp > 0) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) h[r][kPanel] = solution_[row[r]];
    }
    float my_inverse_root = 0.f;
    eliminate_panel<kPanel>(h, diagonal, first_lane, [&](int k, float root, const float* column) {
      if (lane_id() == first_lane + k) my_inverse_root = root;
#pragma unroll
      for (int r = 0; r < kRows; ++r) columns_[warp % 2][k][row[r]] = column[r];
    });
    const bool owns_pivot = row[0] / kPanel == warp;
    if (owns_pivot) inverse_root_[row[0]] = my_inverse_root;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      float value = h[r][kPanel];
      if (warp == panels - 1) {
        const float root = row[r] < kPanel * warp ? inverse_root_[row[r]]
                           : r == 0               ? my_inverse_root
                                                  : 0.f;
        value = value * root * root;
      }
      solution_[row[r]] = value;
    }
    for (int p = warp; p < panels; ++p) barrier();
  }

  template <int kRows, int kLength>
  __device__ __forceinline__ static void subtract_panel(const float (&columns)[kPanel][kLength],
                                                        int warp, const int (&row)[kRows],
                                                        float (&h)[kRows][kPanel + 1]) {
#pragma unroll
    for (int k = 0; k < kPanel; ++k) {
      const float4* mine = reinterpret_cast<const float4*>(columns[k] + kPanel * warp);
      const float4 low = mine[0], high = mine[1];
      const float pivot_row[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const float factor = columns[k][row[r]];
#pragma unroll
        for (int j = 0; j < kPanel; ++j) h[r][j] = fmaf(-factor, pivot_row[j], h[r][j]);
      }
    }
  }

  // Warps meet here from different places in the code, which __syncthreads() does not allow.
  __device__ __forceinline__ static void barrier() { __barrier_sync(0); }

  alignas(16) float columns_[2][kPanel][32 * kMaxRows];
  alignas(16) float solution_[32 * kMaxRows];
  float inverse_root_[32 * kMaxRows];
};

}  // namespace lplb::dense
