// Solves one symmetric positive semidefinite system that fits a block's registers, and can then
// solve it again for another right-hand side.
//
// The method is blocked Gauss-Jordan elimination without row exchanges. It does more arithmetic
// than Cholesky, but needs no back substitution, and latency is what counts here.
//
// Warp w holds panel w, which is 8 columns. It waits for each earlier panel and subtracts it from
// its own. Then it eliminates its own columns (panel.cuh) and publishes them, with the right-hand
// side. The whole block passes one barrier after each panel. Panels alternate between two buffers,
// so a warp may publish its own while the later ones still read the one before.
//
// Invariant: after barrier w, the shared right-hand side has been through the panels 0 to w.
#pragma once

#include "lplb/common/math.h"
#include "lplb/dense/panel.cuh"

namespace lplb::dense {

template <int kMaxSize>
struct GaussJordanShared {
  static constexpr int kWarps = ceil_div(kMaxSize, kPanel);       // that the block needs
  static constexpr int kMaxRows = ceil_div(kMaxSize, kWarpSize);  // that one lane holds

  // Until the end, this passes the right-hand side from each panel's warp to the next. It is zero
  // from n to the next multiple of 32.
  alignas(16) float solution[kWarpSize * kMaxRows];
  alignas(16) float columns[2][kPanel][kWarpSize * kMaxRows];
  float inverse_root[kWarpSize * kMaxRows];
  PivotBlock pivots;
};

// Lives in registers, and takes n <= kMaxSize. Every thread of the block calls each function. Each
// ends with a barrier, after which any thread may read the shared solution.
template <int kMaxSize>
class GaussJordan {
  static constexpr int kRows = GaussJordanShared<kMaxSize>::kMaxRows;

 public:
  __device__ __forceinline__ GaussJordan(GaussJordanShared<kMaxSize>& shared, int n)
      : shared_(shared), n_(n), warp_(warp_id()), panels_(ceil_div(unsigned(n), kPanel)) {}

  // `entry(i, j)` is asked for i < n and j < round_up(n, 8), and need only be finite for j >= n.
  template <class Entry, class Rhs>
  __device__ __forceinline__ void solve(Entry entry, Rhs rhs) {
    if (warp_ >= panels_) return wait_for_panels(panels_);
    float diagonal = 0.f;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int j = 0; j < kPanel; ++j) {
        const float value = entry(min(row(r), n_ - 1), kPanel * warp_ + j);
        panel_[r][j] = row(r) < n_ ? value : 0.f;
        if (r == 0 && lane_id() == first_lane() + j) diagonal = panel_[r][j];
      }
    }
#pragma unroll 1
    for (int p = 0; p < warp_; ++p) {
      wait_for_panels(1);
      subtract_panel(p);
    }
    take_rhs(rhs);
    eliminate_panel(panel_, diagonal, first_lane(), shared_.pivots, [&](int k, float root) {
      if (lane_id() == first_lane() + k) inverse_root_ = root;
#pragma unroll
      for (int r = 0; r < kRows; ++r) shared_.columns[warp_ & 1][k][row(r)] = panel_[r][k];
    });
    if (unsigned(row(0)) / kPanel == warp_) shared_.inverse_root[row(0)] = inverse_root_;
    pass_rhs_on();
  }

  // The same matrix with another right-hand side.
  template <class Rhs>
  __device__ __forceinline__ void solve_again(Rhs rhs) {
    if (warp_ >= panels_) return wait_for_panels(panels_);
    wait_for_panels(warp_);
    take_rhs(rhs);
#pragma unroll
    for (int k = 0; k < kPanel; ++k) {
      const float scaled =
          __shfl_sync(kFullWarp, panel_[0][kPanel] * inverse_root_, first_lane() + k);
#pragma unroll
      for (int r = 0; r < kRows; ++r)
        panel_[r][kPanel] = fmaf(-panel_[r][k], scaled, panel_[r][kPanel]);
    }
    pass_rhs_on();
  }

 private:
  // The row that this lane holds in panel_[r]. The rows are rotated, so that a warp's own pivots
  // are always in panel_[0], in the 8 lanes from first_lane() on.
  __device__ __forceinline__ int row(int r) const {
    return lane_id() + kWarpSize * ((r + unsigned(warp_) / 4) % kRows);
  }
  __device__ __forceinline__ int first_lane() const { return kPanel * (warp_ & 3); }

  // Passes the barriers that follow the next `panels` panels.
  __device__ __forceinline__ static void wait_for_panels(int panels) {
#pragma unroll 1
    for (int p = 0; p < panels; ++p) meet_block();
  }

  __device__ __forceinline__ void subtract_panel(int p) {
#pragma unroll
    for (int k = 0; k < kPanel; ++k) {
      const float* column = shared_.columns[p & 1][k];
      float pivot_row[kPanel];
      load_panel_row(column + kPanel * warp_, pivot_row);
#pragma unroll
      for (int r = 0; r < kRows; ++r)
#pragma unroll
        for (int j = 0; j < kPanel; ++j)
          panel_[r][j] = fmaf(-column[row(r)], pivot_row[j], panel_[r][j]);
    }
  }

  template <class Rhs>
  __device__ __forceinline__ void take_rhs(Rhs rhs) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (warp_ > 0) {
        panel_[r][kPanel] = shared_.solution[row(r)];
      } else {
        const float value = rhs(min(row(r), n_ - 1));
        panel_[r][kPanel] = row(r) < n_ ? value : 0.f;
      }
    }
  }

  // Publishes the right-hand side. The last panel's warp divides it by the pivots, which solves.
  __device__ __forceinline__ void pass_rhs_on() {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      float value = panel_[r][kPanel];
      if (warp_ == panels_ - 1) {
        const float root = row(r) < kPanel * warp_ ? shared_.inverse_root[row(r)]
                           : r == 0                ? inverse_root_
                                                   : 0.f;
        value = value * root * root;
      }
      shared_.solution[row(r)] = value;
    }
    wait_for_panels(panels_ - warp_);
  }

  GaussJordanShared<kMaxSize>& shared_;
  const int n_, warp_, panels_;
  float panel_[kRows][kPanel + 1];  // this lane's rows of the panel, then of the right-hand side
  float inverse_root_ = 0.f;        // of this lane's pivot, if it has one
};

}  // namespace lplb::dense
