// Solves the reduced system of SparseSystem as a dense one, by pair_elimination.cuh.
//
// The two dense columns are updated before it starts (last_columns.cuh). Each then adds an outer
// product to the ranks' matrix, as that is loaded into registers.
//
// Invariant: the product of two entries is rounded before it is weighted, so that (i, j) equals
// (j, i) exactly. The elimination needs that.
#pragma once

#include "lplb/ipm/sparse_memory.cuh"

namespace lplb::ipm {

// A solver for SparseSystem, whose header has the interface, for up to N ranks.
template <class Pattern, int N>
class DenseRanks {
  // One warp needs no barrier, but several share the arithmetic. These were the fastest on an H100.
  static constexpr int kWarps = N <= 16 ? 1 : N <= 32 ? 2 : N <= 64 ? 4 : 8;
  using Elimination = dense::PairElimination<N, kWarps, Pattern::kThreads, Pattern::kMaxRanks>;

 public:
  static constexpr int kFirst = Elimination::kFirst, kThreads = Elimination::kThreads, kBytes = 0;
  static constexpr bool kSumsLastColumns = false;
  using Barrier = typename Elimination::Barrier;

  __device__ __forceinline__ explicit DenseRanks(SparseMemory<Pattern>& shared) : shared_(shared) {}

  template <class Matrix>
  __device__ __forceinline__ void solve(const Matrix& matrix, const LastColumns<Pattern>& columns,
                                        float2 /*last_weights*/, int warp) const {
    const auto last = columns.updated();
    const auto in_row = [&](int i) { return last.in_row(shared_.peak[i], shared_.artificial[i]); };
    const auto entry = [&](float link, float2 left, float2 right) {
      return fmaf(last.peak_weight, __fmul_rn(left.x, right.x),
                  fmaf(last.weight, __fmul_rn(left.y, right.y), link));
    };
    const auto entries = [&](int i, int j) -> float2 {
      const auto two = [&](const float* from) { return reinterpret_cast<const float2&>(from[j]); };
      const float2 links = two(matrix[i]);
      const float2 peak = two(shared_.peak), artificial = two(shared_.artificial);
      return {entry(links.x, in_row(i), last.in_row(peak.x, artificial.x)),
              entry(links.y, in_row(i), last.in_row(peak.y, artificial.y))};
    };
    const auto diagonal_and_rhs = [&](int i) -> float2 {
      const float2 mine = in_row(i);
      return {entry(matrix[i][i], mine, mine), last.add_to(shared_.rhs[i], mine)};
    };

    float2 own_rows[Elimination::kRows];  // loaded now, so that no load follows the elimination
#pragma unroll
    for (int r = 0; r < Elimination::kRows; ++r)
      own_rows[r] = in_row(min(lane_id() + kWarpSize * r, N - 1));
    Elimination(shared_.solver, warp).solve(entries, diagonal_and_rhs, [&](int i, float y) {
      const float2 mine = own_rows[unsigned(i) / kWarpSize];
      shared_.solution[i] = y;
      shared_.last_products[i] = {mine.x * y, mine.y * y};
    });
  }

  __device__ __forceinline__ float2 last_products() const {
    return sum_of_pairs<N>(shared_.last_products);
  }

 private:
  SparseMemory<Pattern>& shared_;
};

}  // namespace lplb::ipm
