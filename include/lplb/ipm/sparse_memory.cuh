// The shared memory of SparseSystem, whose header explains the phases that are named here.
//
// Its layout does not depend on the number of ranks, so it can be cleared before that is known.
#pragma once

#include "lplb/dense/pair_elimination.cuh"
#include "lplb/ipm/last_columns.cuh"

namespace lplb::ipm {

template <class Pattern>
struct SparseMemory {
  static constexpr int kRanks = Pattern::kMaxRanks;

  // What the other columns of a split need to know of one column. It is written once.
  struct alignas(16) Copy {
    float in_rank, cost;  // each divided by the column's value in its split
    int rank;
    int step_index;  // its place in `steps`: the column's number plus 1, or 0 for padding
  };

  // What a column adds to its rank's row of the reduced system. Phase 1 writes it for phase 2.
  struct alignas(16) Share {
    float diagonal, rhs, artificial, unused;
  };

  // A column's scaled x before the last step, and its entry of d. Phase 4 writes it, before the
  // step's length is known.
  struct alignas(8) Step {
    float from, step;
  };

  // One for each non-zero of A outside the last two columns, in SparsePattern's numbering.
  union {
    Copy copy;    // in a split's row
    Share share;  // in a rank's row
  } entries[Pattern::kMaxEntries];
  float products[Pattern::kMaxEntries];  // each non-zero times its x, for the residual

  // Double-buffered, since phase 4 writes the new steps while other threads still read the old.
  Step steps[2][Pattern::kFirstSpare + 1];

  // The reduced system, by rank: its last two columns, its right-hand side and its solution y.
  // SparseRanks reads one more unknown, as padding.
  alignas(16) float peak[kRanks], artificial[kRanks], rhs[kRanks], solution[kRanks + 1];
  alignas(16) float2 last_products[kRanks];  // y times the rank's entries in the last two columns
  float last_x[2];                           // the peak and the artificial variable

  typename LastColumns<Pattern>::Shared last;
  dense::PairShared<kRanks> solver;
  typename Pattern::Shared pattern;

  // The ranks' solver and then Links take the memory from here on, as much as they need.
  __device__ __forceinline__ void* end() { return this + 1; }

  // Zeros all that may be read as padding. Every thread of the block calls. It has no barrier.
  __device__ __forceinline__ void clear() {
    const int t = threadIdx.x;
#pragma unroll
    for (int i = 0; i < Pattern::kMaxEntries; i += Pattern::kThreads)
      if (i + t < Pattern::kMaxEntries) {
        entries[i + t].share = {};
        products[i + t] = 0.f;
      }
    if (t < kRanks) peak[t] = artificial[t] = rhs[t] = 0.f;
    if (t < 2) steps[t][0] = {};
    last.clear();
  }
};

}  // namespace lplb::ipm
