// Solves one small positive semidefinite system by Gauss-Jordan, two pivots at a time.
//
// The matrix is in registers: the pairs of columns are dealt out to the warps, and the rows to the
// lanes. In a step, one warp publishes its pair, and all pass one barrier. Then every thread
// eliminates the pivots for itself, and applies them to the next pair alone. The other columns
// follow one step later, in the time that the next roots take.
// Invariant: every update is v v^T, so both triangles hold the same bits; see eliminate_panel().
#pragma once

#include "lplb/common/part_barrier.cuh"
#include "lplb/dense/panel.cuh"

namespace lplb::dense {

template <int kMaxSize>
struct PairShared {
  struct alignas(16) Row {
    float2 pair;
    float rhs;
    float scale;  // the least pivot that is kept; past the pivot, one over its root
  };

  // Even and odd steps have their own.
  Row rows[2][round_up(kMaxSize, 32)];
  alignas(16) float2 factors[2][round_up(kMaxSize, 32)];  // v, of the step before
};

// It runs on the kWarps warps before thread kEnd.
template <int N, int kWarps, int kEnd, int kMaxSize>
class PairElimination {
  using Row = typename PairShared<kMaxSize>::Row;

 public:
  static constexpr int kThreads = 32 * kWarps, kFirst = kEnd - kThreads;
  static constexpr int kRows = ceil_div(N, 32), kPairs = N / 2 / kWarps;  // of one thread
  using Barrier = PartBarrier<1, kThreads>;
  static_assert(kFirst >= 0 && N % (2 * kWarps) == 0);

  // `warp` counts from the block's first. A barrier must come between two uses of `shared`.
  __device__ __forceinline__ PairElimination(PairShared<kMaxSize>& shared, int warp)
      : s_(shared), warp_(kWarps == 1 ? 0 : unsigned(warp - kFirst / 32) % kWarps) {}

  // `entries(i, j)` gives those in columns j and j + 1, and `diagonal_and_rhs(i)` a pair too. The
  // first warp calls `take(i, unknown)`.
  template <class Entries, class DiagonalAndRhs, class Take>
  __device__ __forceinline__ void solve(Entries entries, DiagonalAndRhs diagonal_and_rhs,
                                        Take take) {
    each_row([&](int r, int i) {
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) h_[r][pair] = entries(min(i, N - 1), column(pair));
      const float2 side = diagonal_and_rhs(min(i, N - 1));
      next_[r] = {h_[r][0], side.y, kPivotTolerance<float> * side.x};
    });
    // The steps of a round prepare each warp's pair of that number in turn.
#pragma unroll
    for (int round = 0; round <= kPairs; ++round)
#pragma unroll(kUnrolled ? kWarps : 1)
      for (int step = max(kWarps * round - 1, 0); step < min(kWarps * (round + 1) - 1, N / 2);
           ++step)
        take_step(round, step);
    each_row([&](int r, int i) {
      if (warp_ == 0 && i < N) take(i, next_[r].rhs * next_[r].scale * next_[r].scale);
    });
  }

 private:
  // In long unrolled code the compiler puts updates off, until it runs out of registers.
  static constexpr bool kUnrolled = kRows == 1;

  // The Cholesky factor of two rows' block. A root is one over its diagonal, or 0 for a dropped
  // pivot.
  struct Pivots {
    // By way of the determinant, the second root does not wait for the first.
    __device__ __forceinline__ Pivots(Row top, Row bottom) {
      const float a = top.pair.x, b = bottom.pair.x, c = bottom.pair.y;
      first_root = quick_inverse_root_of(a, top.scale), below = b * first_root;
      const float with_first = quick_inverse_root_of(fmaf(a, c, -b * b), a * bottom.scale);
      const float alone = quick_inverse_root_of(c, bottom.scale);
      second_root = fmaf(with_first, a * first_root, a > top.scale ? 0.f : alone);
      of_rhs = factors_of({top.rhs, bottom.rhs});
    }

    __device__ __forceinline__ float2 factors_of(float2 pair) const {
      const float first = __fmul_rn(pair.x, first_root);
      return {first, __fmul_rn(fmaf(-first, below, pair.y), second_root)};
    }

    // Returns the row's factors. `offset` counts from the first pivot's row.
    __device__ __forceinline__ float2 eliminate(Row& row, int offset, bool may_be_pivot) const {
      if (may_be_pivot && offset == 0) row.pair.x = 0.f, row.scale = first_root;
      float2 v = factors_of(row.pair);
      if (may_be_pivot && offset == 1) v.y = 0.f, row.scale = second_root;
      row.rhs = subtract(row.rhs, v, of_rhs);
      return v;
    }

    float first_root, below, second_root;
    float2 of_rhs;
  };

  template <class Visit>
  __device__ __forceinline__ static void each_row(Visit visit) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) visit(r, lane_id() + 32 * r);
  }

  // The first of one of this warp's pairs.
  __device__ __forceinline__ int column(int pair) const { return 2 * (warp_ + kWarps * pair); }

  __device__ __forceinline__ void take_step(int round, int step) {
    const int k = 2 * step;
    const bool has_next = round < kPairs;
    Row* const rows = s_.rows[step & 1];
    float2* const factors = s_.factors[step & 1];
    if (warp_ == unsigned(step) % kWarps)
      each_row([&](int r, int i) {
        rows[i] = next_[r];
        if (has_next) factors[i] = v_[r];
      });
    sync();
    const Row top = rows[k], bottom = rows[k + 1];
    const float2 after[] = {rows[has_next ? k + 2 : 0].pair, rows[has_next ? k + 3 : 0].pair};
    if (kWarps > 1) each_row([&](int r, int i) { next_[r].pair = rows[i].pair; });
#pragma unroll
    for (int pair = kUnrolled && step == 0 ? kPairs : round; pair < kPairs; ++pair) {
      const float4 two = *reinterpret_cast<const float4*>(factors + column(pair));
      each_row([&](int r, int) {
        h_[r][pair] = subtract(h_[r][pair], v_[r], {two.x, two.y}, {two.z, two.w});
      });
    }
    const Pivots pivots(top, bottom);
    each_row([&](int r, int i) {
      const bool may_be_pivot = (kWarps * round - 1) / 16 == r || kWarps * round / 16 == r;
      v_[r] = pivots.eliminate(next_[r], i - k, may_be_pivot);
      if (has_next)
        next_[r].pair =
            subtract(h_[r][round], v_[r], pivots.factors_of(after[0]), pivots.factors_of(after[1]));
    });
  }

  __device__ __forceinline__ static float subtract(float entry, float2 left, float2 right) {
    return fmaf(-left.y, right.y, fmaf(-left.x, right.x, entry));
  }

  __device__ __forceinline__ static float2 subtract(float2 pair, float2 left, float2 first,
                                                    float2 second) {
    return {subtract(pair.x, left, first), subtract(pair.y, left, second)};
  }

  __device__ __forceinline__ static void sync() {
    if constexpr (kThreads == 32)
      __syncwarp();
    else
      Barrier::sync();
  }

  PairShared<kMaxSize>& s_;
  const int warp_;
  float2 h_[kRows][kPairs], v_[kRows] = {};
  Row next_[kRows];
};

}  // namespace lplb::dense
