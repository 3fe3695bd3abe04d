// The two dense columns of SparseSystem: the peak's and the artificial variable's.
//
// A dense column would fill the whole normal matrix. So these two are kept apart while the splits
// are eliminated, and are then added to the ranks' matrix as two outer products. This is the usual
// treatment of dense columns, by the Sherman-Morrison-Woodbury formula.
//
// Let W be the diagonal 2 x 2 matrix of their weights, and c their two costs. Let a split have the
// two entries u in these columns, the pivot p, and the weighted mean cost m of its columns. Then
// eliminating the splits replaces
//
//   W^-1  by  M = W^-1 + sum u u^T / p        and        c  by  c - sum u m.
//
// A true split has no entry in the peak's column. So M is diagonal, and only the artificial
// column's weight and cost change.
//
// But a rank does have such an entry, and ranks can be eliminated before these columns too: the
// lone ones (sparse_pattern.cuh), or all (sparse_ranks.cuh). They then count as splits, and M is
// factored as L D L^T. That subtracts a multiple of the peak's column from the artificial one, and
// leaves the diagonal weights D^-1. The second pivot is computed as a sum of squares, in a second
// pass: one split often dwarfs all others, and the usual difference would cancel.
//
// In each step, the columns call add_split(), then one warp calls sum(), and then any thread may
// call updated() and solved(). The caller puts a barrier between these stages.
#pragma once

#include "lplb/common/reduce.cuh"
#include "lplb/ipm/rule.h"

namespace lplb::ipm {

template <class Pattern>
class LastColumns {
  static constexpr bool kMayHaveRanks = Pattern::kFindsLoneRanks;
  static constexpr int kSplits = Pattern::kMaxSplits;
  static constexpr int kAllRows = kMayHaveRanks ? round_up(Pattern::kRows, kWarpSize) : 1;

 public:
  // The two columns once the splits are eliminated. A name without "peak" is the artificial one's.
  struct alignas(16) Updated {
    float weight, cost;
    float weight_ratio;  // the new weight over the old
    float peak_weight, peak_cost, peak_weight_ratio;
    float multiplier;    // the entry of L below the diagonal
    float off_diagonal;  // that of M

    // A row's entries in the two columns, after the multiple of the first is subtracted.
    __device__ __forceinline__ float2 in_row(float peak, float artificial) const {
      return {peak, kMayHaveRanks ? fmaf(-multiplier, peak, artificial) : artificial};
    }

    // A row's right-hand side with what the two columns add to it. `entries` is from in_row().
    __device__ __forceinline__ float add_to(float rhs, float2 entries) const {
      return rhs + peak_weight * peak_cost * entries.x + weight * cost * entries.y;
    }
  };

  // What follows for the two columns from the ranks' solution.
  struct Solved {
    float of_peak, of_artificial;  // their reduced costs, c - A^T y
    float in_own_split;  // what they add to the right-hand side of the calling column's split
  };

  // u, 1 / p and m.
  struct alignas(16) Split {
    float peak, artificial, inverse_pivot, cost;
  };

  struct Shared {
    alignas(16) float2 terms[kSplits];  // each split's u^2 / p and u m, in the artificial column
    Split splits[kAllRows];             // used instead of `terms` if there are ranks
    Updated updated;

    __device__ __forceinline__ void clear() {
      if (threadIdx.x < kSplits) terms[threadIdx.x] = {};
      if (kMayHaveRanks && threadIdx.x < kAllRows) splits[threadIdx.x] = {};
    }
  };

  // `gets_ranks` says whether sum() will be given ranks. A split with no column is never added, and
  // its pivot is the ridge, which is stored here.
  __device__ __forceinline__ LastColumns(Shared& shared, const Pattern& pattern, bool gets_ranks)
      : shared_(shared), pattern_(pattern), has_ranks_(gets_ranks || pattern.has_lone_ranks) {
    store_if(pattern.row.is_split, threadIdx.x,
             {.peak = pattern.row.peak,
              .artificial = pattern.row.artificial,
              .inverse_pivot = 1.f / kRidge<float>,
              .cost = 0.f});
  }

  // For the split of this thread's column. Only the call of the split's first column counts.
  __device__ __forceinline__ void add_split(float inverse_pivot, float mean_cost) const {
    const auto& column = pattern_.column;
    store_if(column.first_of_split, column.split,
             {.peak = column.split_peak,
              .artificial = column.split_artificial,
              .inverse_pivot = inverse_pivot,
              .cost = mean_cost});
  }

  // Takes the two weights in W, and any kRanks eliminated ranks. Publishes the Updated columns.
  template <int kRanks = 0>
  __device__ __forceinline__ void sum(float2 weights, const Split* ranks = nullptr) const {
    const auto [peak_weight, weight] = weights;
    Updated last{.cost = pattern_.artificial_cost,
                 .peak_weight = peak_weight,
                 .peak_cost = pattern_.peak_cost,
                 .peak_weight_ratio = 1.f};
    const float2 sums =
        has_ranks() ? sum_with_ranks<kRanks>(last, ranks) : sum_of_pairs<kSplits>(shared_.terms);
    last.weight_ratio = quick_reciprocal(fmaf(weight, sums.x, 1.f));
    last.weight = weight * last.weight_ratio;
    last.cost -= sums.y;
    if (lane_id() == 0) shared_.updated = last;
  }

  __device__ __forceinline__ Updated updated() const { return shared_.updated; }

  // Back substitution. `products` has the dot product of each updated column with the ranks' y.
  __device__ __forceinline__ Solved solved(Updated last, float2 products) const {
    const float peak_rest = last.peak_cost - products.x, rest = last.cost - products.y;
    const float2 own = last.in_row(pattern_.column.split_peak, pattern_.column.split_artificial);
    if constexpr (!kMayHaveRanks)
      return {.of_peak = peak_rest,
              .of_artificial = last.weight_ratio * rest,
              .in_own_split = own.y * last.weight * rest};
    return {
        .of_peak = last.peak_weight_ratio * fmaf(-last.off_diagonal, last.weight * rest, peak_rest),
        .of_artificial = last.weight_ratio * rest,
        .in_own_split = own.x * last.peak_weight * peak_rest + own.y * last.weight * rest};
  }

 private:
  __device__ __forceinline__ bool has_ranks() const { return kMayHaveRanks && has_ranks_; }

  // The arithmetic comes before the condition, so that the stores need no branch.
  __device__ __forceinline__ void store_if(bool condition, int row, Split split) const {
    const float2 terms = {opaque(split.artificial * split.artificial * split.inverse_pivot),
                          opaque(split.artificial * split.cost)};
    if (condition && has_ranks()) shared_.splits[row] = split;
    if (condition && !has_ranks()) shared_.terms[row] = terms;
  }

  // Completes the peak's part of `last`. Returns what is to be added to the artificial column's
  // inverse weight, and what is to be subtracted from its cost.
  template <int kRanks>
  __device__ __forceinline__ float2 sum_with_ranks(Updated& last, const Split* ranks) const {
    const auto each_split = [&](auto visit) {
#pragma unroll
      for (int first = 0; first < kAllRows; first += kWarpSize)
        visit(Split(shared_.splits[first + lane_id()]));
#pragma unroll
      for (int first = 0; first < kRanks; first += kWarpSize)
        visit(Split(ranks[first + lane_id()]));
    };
    float peak_squares = 0.f, peak_cost_shift = 0.f, squares = 0.f, cost_shift = 0.f;

    // First pass: the first column of M, which gives the first pivot and the multiplier.
    each_split([&](Split split) {
      peak_squares += split.peak * split.inverse_pivot * split.peak;
      last.off_diagonal += split.peak * split.inverse_pivot * split.artificial;
      peak_cost_shift += split.peak * split.cost;
      cost_shift += split.artificial * split.cost;
    });
    reduce_warp(Sum{}, peak_squares, last.off_diagonal, peak_cost_shift, cost_shift);
    last.peak_weight_ratio = quick_reciprocal(fmaf(last.peak_weight, peak_squares, 1.f));
    last.peak_weight *= last.peak_weight_ratio;
    last.peak_cost -= peak_cost_shift;
    last.multiplier = last.peak_weight * last.off_diagonal;

    // Second pass: the second pivot. Its last term is multiplier^2 over the peak's old weight.
    each_split([&](Split split) {
      const float entry = last.in_row(split.peak, split.artificial).y;
      squares += entry * entry * split.inverse_pivot;
    });
    return {warp_sum(squares) + last.multiplier * last.peak_weight_ratio * last.off_diagonal,
            cost_shift + last.multiplier * last.peak_cost};
  }

  Shared& shared_;
  const Pattern& pattern_;
  const bool has_ranks_;
};

}  // namespace lplb::ipm
