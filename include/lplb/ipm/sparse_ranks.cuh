// Solves the reduced system of SparseSystem by a sparse Cholesky factorization.
//
// The ranks' graph is usually close to a forest, so a few rounds eliminate all of them, many ranks
// side by side in each (elimination_order.cuh). The two dense columns are left for last: they and
// the right-hand side are carried along as three more columns. last_columns.cuh then treats each
// eliminated rank as a split with a pivot of 1.
//
// The factorization is left-looking. With K the ranks' matrix, the round of pivot k computes
//
//   p = K_kk - sum L_km^2        L_jk = (K_jk - sum L_jm L_km) / sqrt(p)
//
// where m runs over the earlier pivots that k was a neighbour of. L_jm is 0 unless j was one too.
// Each L_jk has a thread of its own. The first of a pivot's threads also stores the three further
// columns, and later finds the rank's unknown by back substitution, which takes the rounds in the
// opposite order. A barrier of the solver's warps follows each round.
//
// L is stored in the ranks' matrix, with L_jk at (k, j). K_jk is read from (j, k), so the fill's
// zeros there stay zeros for the next step.
//
// Invariant: no round reads what that same round writes, and each sum has a fixed order.
#pragma once

#include "lplb/common/part_barrier.cuh"
#include "lplb/dense/panel.cuh"
#include "lplb/ipm/elimination_order.cuh"
#include "lplb/ipm/sparse_memory.cuh"

namespace lplb::ipm {

// A solver for SparseSystem, whose header has the interface, for up to N ranks. It runs on all
// spare warps.
template <class Pattern, int N>
class SparseRanks {
  using Eliminated = typename LastColumns<Pattern>::Split;
  // With more rounds, DenseRanks is faster on an H100.
  static constexpr int kMostRounds = N <= 64 ? 9 : 24;
  static_assert(Pattern::kFindsLoneRanks, "otherwise LastColumns takes no ranks");
  static_assert(N % kWarpSize == 0, "LastColumns reads the ranks a whole warp at a time");

 public:
  static constexpr int kFirst = Pattern::kFirstSpare, kThreads = Pattern::kThreads - kFirst;
  static constexpr bool kSumsLastColumns = true;
  static constexpr int kBarrierName = 1;  // 0 is the whole block's
  using Barrier = PartBarrier<kBarrierName, kThreads>;

  struct Shared {
    // Each rank's three further columns, divided by sqrt(p), with the right-hand side as `cost`.
    // Those past the last rank are zeros.
    Eliminated eliminated[N + 1];
    EliminationOrder<N, kMostRounds, /*kMostEntries=*/kThreads> order;
  };
  static constexpr int kBytes = sizeof(Shared);

  // Returns the number of rounds, or 0 if DenseRanks must be used. Every thread of the block calls,
  // and gets the same answer. It ends with a barrier.
  __device__ __forceinline__ static int analyze(SparseMemory<Pattern>& system, int ranks) {
    Shared& shared = *static_cast<Shared*>(system.end());
    if (threadIdx.x <= N) shared.eliminated[threadIdx.x] = {};
    if (threadIdx.x == 0) system.solution[N] = 0.f;
    return shared.order.template find<Pattern>(system.pattern, ranks);
  }

  // `rounds` is what analyze() returned.
  __device__ __forceinline__ SparseRanks(SparseMemory<Pattern>& system, int rounds)
      : system_(system), shared_(*static_cast<Shared*>(system.end())), rounds_(rounds) {
    const auto& order = shared_.order;
    const bool has_entry = threadIdx.x - kFirst < order.entry_count;
    const auto entry = order.entries[has_entry ? threadIdx.x - kFirst : 0];
    pivot_ = entry.pivot;
    later_rank_ = entry.later_rank;
    own_round_ = has_entry ? entry.round : -1;
    is_first_ = entry.is_first;
    earlier_ = decltype(earlier_)(order.earlier[pivot_]);
    later_ = decltype(later_)(order.later[pivot_]);
  }

  // CachedRanks pads with the number N, so this reads zeros from the matrix's row and column N.
  template <class Matrix>
  __device__ __forceinline__ void solve(Matrix& matrix, const LastColumns<Pattern>& last,
                                        float2 last_weights, int warp) const {
    const int k = pivot_, j = later_rank_;
    const float diagonal = matrix[k][k];
    float entry = matrix[j][k], inverse_root = 0.f;
    float peak = system_.peak[k], artificial = system_.artificial[k], rhs = system_.rhs[k];

    // Factor, and substitute forward.
#pragma unroll 1
    for (int round = 0; round < rounds_; ++round) {
      if (round == own_round_) {
        float pivot = diagonal;
        if (round > 0)
          earlier_.each([&](int m) {
            const float own = matrix[m][k];
            const Eliminated other = shared_.eliminated[m];
            pivot = fmaf(-own, own, pivot);
            entry = fmaf(-own, matrix[m][j], entry);
            peak = fmaf(-own, other.peak, peak);
            artificial = fmaf(-own, other.artificial, artificial);
            rhs = fmaf(-own, other.cost, rhs);
          });
        inverse_root = inverse_root_of(pivot, diagonal);
        peak *= inverse_root;
        artificial *= inverse_root;
        rhs *= inverse_root;
        if (j < N) matrix[k][j] = entry * inverse_root;
        if (is_first_) shared_.eliminated[k] = {peak, artificial, /*inverse_pivot=*/1.f, rhs};
      }
      Barrier::sync();
    }

    // Solve the two dense columns' 2 x 2 system, and add its solution to each right-hand side.
    if (kWarpSize * (warp + 1) == Pattern::kThreads)
      last.template sum<N>(last_weights, shared_.eliminated);
    Barrier::sync();
    const auto updated = last.updated();
    rhs = updated.add_to(rhs, updated.in_row(peak, artificial));

    // Substitute back. The caller's barrier ends the last round.
#pragma unroll 1
    for (int round = rounds_ - 1;; --round) {
      if (round == own_round_ && is_first_) {
        later_.each([&](int i) { rhs = fmaf(-matrix[k][i], system_.solution[i], rhs); });
        system_.solution[k] = rhs * inverse_root;
      }
      if (round == 0) break;
      Barrier::sync();
    }
  }

  // Nothing is left of the last two columns, since all ranks were eliminated before them.
  __device__ __forceinline__ float2 last_products() const { return {}; }

 private:
  // 1 / sqrt(p). Without the dense columns, the last pivot of a group of connected ranks is only
  // the weight of their slacks, and can drown in rounding. With the peak's column, their block is
  // no longer singular, so that direction must be kept. The pivot is therefore not dropped as in
  // pivot.h, but raised to the size of that rounding.
  __device__ __forceinline__ static float inverse_root_of(float pivot, float diagonal) {
    const float floor = fmaxf(dense::kPivotTolerance<float> * diagonal, kRidge<float>);
    return dense::quick_inverse_root(fmaxf(pivot, floor));
  }

  SparseMemory<Pattern>& system_;
  Shared& shared_;
  const int rounds_;

  // This thread's k and j, and the round of k. A thread without an entry has no round.
  int pivot_, later_rank_, own_round_;
  bool is_first_;
  // The last pivots have many earlier neighbours, but few pivots have many later ones.
  CachedRanks<N, 8> earlier_;
  CachedRanks<N, 4> later_;
};

}  // namespace lplb::ipm
