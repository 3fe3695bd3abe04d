// Solves one positive semidefinite system that fits a block's registers, for several right-hand
// sides in turn.
//
// A warp owns a panel of 8 columns. In its turn it eliminates them and publishes them, and after
// one barrier the later warps subtract them. Gauss-Jordan does more arithmetic than Cholesky, but
// needs no back substitution, and latency is what counts here.
#pragma once

#include "lplb/common/math.h"
#include "lplb/dense/panel.cuh"

namespace lplb::dense {

template <int kMaxSize>
struct GaussJordanShared {
  static constexpr int kWarps = ceil_div(kMaxSize, kPanel);  // that the block needs
  static constexpr int kMaxRows = ceil_div(kMaxSize, 32);    // that one lane holds

  // Zero from n to the next multiple of 32. Until the end, the right-hand side passes through it
  // from each panel's warp to the next.
  alignas(16) float solution[32 * kMaxRows];
  alignas(16) float columns[2][kPanel][32 * kMaxRows];
  float inverse_root[32 * kMaxRows];
  PivotBlock pivots;
};

// Lives in registers, and takes n <= 32 * kRows. Every thread of the block calls each function,
// which ends with a barrier, after which the shared solution holds.
template <int kMaxSize, int kRows = GaussJordanShared<kMaxSize>::kMaxRows>
class GaussJordan {
 public:
  __device__ __forceinline__ GaussJordan(GaussJordanShared<kMaxSize>& shared, int n)
      : s_(shared), n_(n), warp_(warp_id()), panels_(ceil_div(unsigned(n), kPanel)) {}

  // `entry(i, j)` is asked for i < n and j < round_up(n, 8), and need only be finite for j >= n.
  template <class Entry, class Rhs>
  __device__ __forceinline__ void solve(Entry entry, Rhs rhs) {
    if (warp_ >= panels_) return wait(panels_);
    float diagonal = 0.f;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int j = 0; j < kPanel; ++j) {
        const float value = entry(min(row(r), n_ - 1), kPanel * warp_ + j);
        h_[r][j] = row(r) < n_ ? value : 0.f;
        if (r == 0 && lane_id() == first_lane() + j) diagonal = h_[r][j];
      }
    }
#pragma unroll 1
    for (int p = 0; p < warp_; ++p) {
      wait(1);
      subtract_panel(p);
    }
    take_rhs(rhs);
    eliminate_panel(h_, diagonal, first_lane(), s_.pivots, [&](int k, float root) {
      if (lane_id() == first_lane() + k) inverse_root_ = root;
#pragma unroll
      for (int r = 0; r < kRows; ++r) s_.columns[warp_ & 1][k][row(r)] = h_[r][k];
    });
    if (unsigned(row(0)) / kPanel == warp_) s_.inverse_root[row(0)] = inverse_root_;
    pass_rhs_on();
  }

  // The same matrix with another right-hand side.
  template <class Rhs>
  __device__ __forceinline__ void solve_again(Rhs rhs) {
    if (warp_ >= panels_) return wait(panels_);
    wait(warp_);
    take_rhs(rhs);
#pragma unroll
    for (int k = 0; k < kPanel; ++k) {
      const float scaled = __shfl_sync(kFullWarp, h_[0][kPanel] * inverse_root_, first_lane() + k);
#pragma unroll
      for (int r = 0; r < kRows; ++r) h_[r][kPanel] = fmaf(-h_[r][k], scaled, h_[r][kPanel]);
    }
    pass_rhs_on();
  }

 private:
  // Rotated, so that a warp finds its own pivots in row(0), from first_lane() on.
  __device__ __forceinline__ int row(int r) const {
    return lane_id() + 32 * ((r + unsigned(warp_) / 4) % kRows);
  }
  __device__ __forceinline__ int first_lane() const { return kPanel * (warp_ & 3); }

  // There is a barrier after each panel.
  __device__ __forceinline__ static void wait(int panels) {
#pragma unroll 1
    for (int p = 0; p < panels; ++p) meet_block();
  }

  __device__ __forceinline__ void subtract_panel(int p) {
#pragma unroll
    for (int k = 0; k < kPanel; ++k) {
      const float* column = s_.columns[p & 1][k];
      float pivot_row[kPanel];
      load_panel_row(column + kPanel * warp_, pivot_row);
#pragma unroll
      for (int r = 0; r < kRows; ++r)
#pragma unroll
        for (int j = 0; j < kPanel; ++j) h_[r][j] = fmaf(-column[row(r)], pivot_row[j], h_[r][j]);
    }
  }

  template <class Rhs>
  __device__ __forceinline__ void take_rhs(Rhs rhs) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (warp_ > 0) {
        h_[r][kPanel] = s_.solution[row(r)];
      } else {
        const float value = rhs(min(row(r), n_ - 1));
        h_[r][kPanel] = row(r) < n_ ? value : 0.f;
      }
    }
  }

  // The last panel's warp divides by the pivots.
  __device__ __forceinline__ void pass_rhs_on() {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      float value = h_[r][kPanel];
      if (warp_ == panels_ - 1) {
        const float root = row(r) < kPanel * warp_ ? s_.inverse_root[row(r)]
                           : r == 0                ? inverse_root_
                                                   : 0.f;
        value = value * root * root;
      }
      s_.solution[row(r)] = value;
    }
    wait(panels_ - warp_);
  }

  GaussJordanShared<kMaxSize>& s_;
  const int n_, warp_, panels_;
  float h_[kRows][kPanel + 1];  // this lane's rows of the panel, then of the right-hand side
  float inverse_root_ = 0.f;    // of this lane's pivot, if it has one
};

// GaussJordan::solve() with no more rows a lane than n needs.
template <int kRows = 1, int kMaxSize, class Entry, class Rhs>
__device__ __forceinline__ void solve_once(GaussJordanShared<kMaxSize>& shared, int n, Entry entry,
                                           Rhs rhs) {
  if constexpr (32 * kRows < kMaxSize) {
    if (n > 32 * kRows) return solve_once<kRows + 1>(shared, n, entry, rhs);
  }
  GaussJordan<kMaxSize, kRows>(shared, n).solve(entry, rhs);
}

}  // namespace lplb::dense
