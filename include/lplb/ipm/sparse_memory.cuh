// The shared memory of SparseSystem. It is the same for any number of ranks.
#pragma once

#include "lplb/dense/pair_elimination.cuh"
#include "lplb/ipm/last_columns.cuh"

namespace lplb::ipm {

template <class Pattern>
struct SparseMemory {
  static constexpr int kRanks = Pattern::kMaxRanks;

  // A column, as the other copies of its split see it.
  struct alignas(16) Copy {
    float in_rank, cost;
    int rank, column_from_one;
  };

  // What a column adds to its rank's row of the reduced system.
  struct alignas(16) Share {
    float diagonal, rhs, artificial, unused;
  };

  // A column's last step, before its length was known.
  struct alignas(8) Step {
    float from, step;
  };

  union {
    Copy copy;    // in a split's row
    Share share;  // in a rank's row
  } entries[Pattern::kMaxEntries];
  float products[Pattern::kMaxEntries];  // with x, for the residual
  Step steps[2][Pattern::kColumns + 1];  // they take turns; the first of each is for the padding
  alignas(16) float peak[kRanks], artificial[kRanks], rhs[kRanks], solution[kRanks];
  alignas(16) float2 last_products[kRanks];  // of the solution and the last two columns
  float last_x[2];
  typename LastColumns<Pattern>::Shared last;
  dense::PairShared<kRanks> solver;
  typename Pattern::Shared pattern;

  // Links takes the memory from here on, as much as its ranks and splits need.
  __device__ __forceinline__ void* end() { return this + 1; }

  // Every thread of the block calls. No barrier.
  __device__ __forceinline__ void clear() {
    const int t = threadIdx.x;
#pragma unroll
    for (int i = 0; i < Pattern::kMaxEntries; i += Pattern::kThreads)
      if (i + t < Pattern::kMaxEntries) entries[i + t].share = {}, products[i + t] = 0.f;
    if (t < kRanks) peak[t] = artificial[t] = rhs[t] = 0.f;
    if (t < 2) steps[t][0] = {};
    last.clear();
  }
};

}  // namespace lplb::ipm
