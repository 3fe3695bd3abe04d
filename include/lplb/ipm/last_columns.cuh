// The peak's and the artificial variable's columns of SparseSystem, once the splits are eliminated.
//
// A split with the entries u in these columns and the pivot p adds u u^T / p to the inverse of
// their 2 x 2 weights. Only lone ranks have an entry for the peak. With those, a multiple of the
// peak's column (the "shear") is taken from the artificial one, which makes the weights diagonal
// again. The sums for that take two passes, since one split often dwarfs all others.
//
// A split's first column calls add_split(), one warp sum(), and any thread the rest, with a barrier
// between each two of these.
#pragma once

#include "lplb/common/reduce.cuh"
#include "lplb/ipm/rule.h"

namespace lplb::ipm {

template <class Pattern>
class LastColumns {
  static constexpr bool kHasLone = Pattern::kFindsLoneRanks;
  static constexpr int kSplits = 32 * Pattern::kSplitWords;
  static constexpr int kAllRows = kHasLone ? round_up(Pattern::kRows, 32) : 1;

 public:
  // The artificial column has the names without a prefix. Damping is the new weight over the old.
  struct alignas(16) Reduced {
    float weight, cost, damping, peak_weight;
    float peak_cost, peak_damping, shear, coupling;

    __device__ __forceinline__ float2 in_row(float peak, float artificial) const {
      return {peak, kHasLone ? fmaf(-shear, peak, artificial) : artificial};
    }
  };

  struct Solved {
    float peak_cost, artificial_cost;  // c - A^T y
    float in_own_split;                // what they take from the row of this column's split
  };

  struct alignas(16) Split {
    float peak, artificial, inverse_pivot, cost;
  };

  struct Shared {
    alignas(16) float2 terms[kSplits];  // a split adds to the stiffness, and takes from the cost
    Split splits[kAllRows];             // in their place, with lone ranks
    Reduced reduced;

    __device__ __forceinline__ void clear() {
      if (threadIdx.x < kSplits) terms[threadIdx.x] = {};
      if (kHasLone && threadIdx.x < kAllRows) splits[threadIdx.x] = {};
    }
  };

  __device__ __forceinline__ LastColumns(Shared& shared, const Pattern& pattern)
      : s_(shared), pattern_(pattern) {
    if (pattern.row.is_split)  // stands for a split without copies
      store(threadIdx.x, {pattern.row.peak, pattern.row.artificial, 1.f / kRidge<float>, 0.f});
  }

  // `cost` is the weighted mean of its copies'.
  __device__ __forceinline__ void add_split(float inverse_pivot, float cost) const {
    const auto& column = pattern_.column;
    store(column.split, {column.split_peak, column.split_artificial, inverse_pivot, cost});
  }

  __device__ __forceinline__ void sum(float peak_weight, float weight) const {
    Reduced last{0.f, pattern_.artificial_cost, 0.f, peak_weight, pattern_.peak_cost, 1.f, 0.f,
                 0.f};
    const float2 sums = has_lone() ? sum_with_lone(last) : sum_of_pairs<kSplits>(s_.terms);
    last.damping = quick_reciprocal(fmaf(weight, sums.x, 1.f));
    last.weight = weight * last.damping, last.cost -= sums.y;
    if (lane_id() == 0) s_.reduced = last;
  }

  __device__ __forceinline__ Reduced reduced() const { return s_.reduced; }

  // `products` are those of the two columns with the ranks' unknowns.
  __device__ __forceinline__ Solved solved(float2 products) const {
    const Reduced last = reduced();
    const float peak_rest = last.peak_cost - products.x, rest = last.cost - products.y;
    const float2 own = last.in_row(pattern_.column.split_peak, pattern_.column.split_artificial);
    if constexpr (!kHasLone) return {peak_rest, last.damping * rest, own.y * last.weight * rest};
    return {last.peak_damping * fmaf(-last.coupling, last.weight * rest, peak_rest),
            last.damping * rest, own.x * last.peak_weight * peak_rest + own.y * last.weight * rest};
  }

 private:
  __device__ __forceinline__ bool has_lone() const { return kHasLone && pattern_.has_lone_ranks; }

  __device__ __forceinline__ void store(int row, Split split) const {
    if (has_lone())
      s_.splits[row] = split;
    else
      s_.terms[row] = {split.artificial * split.artificial * split.inverse_pivot,
                       split.artificial * split.cost};
  }

  // Completes the peak's part of `last`, and returns the sums of the artificial column's terms.
  __device__ __forceinline__ float2 sum_with_lone(Reduced& last) const {
    const auto each_split = [&](auto visit) {
#pragma unroll
      for (int first = 0; first < kAllRows; first += 32) visit(Split(s_.splits[first + lane_id()]));
    };
    float peak_stiffness = 0.f, peak_pull = 0.f, stiffness = 0.f, pull = 0.f;
    each_split([&](Split split) {
      peak_stiffness += split.peak * split.inverse_pivot * split.peak;
      last.coupling += split.peak * split.inverse_pivot * split.artificial;
      peak_pull += split.peak * split.cost, pull += split.artificial * split.cost;
    });
    reduce_warp(Sum{}, peak_stiffness, last.coupling, peak_pull, pull);
    last.peak_damping = quick_reciprocal(fmaf(last.peak_weight, peak_stiffness, 1.f));
    last.peak_weight *= last.peak_damping, last.peak_cost -= peak_pull;
    last.shear = last.peak_weight * last.coupling;
    each_split([&](Split split) {
      const float sheared = last.in_row(split.peak, split.artificial).y;
      stiffness += sheared * sheared * split.inverse_pivot;
    });
    return {warp_sum(stiffness) + last.shear * last.peak_damping * last.coupling,
            pull + last.shear * last.peak_cost};
  }

  Shared& s_;
  const Pattern& pattern_;
};

}  // namespace lplb::ipm
