// Solves one small symmetric positive semidefinite system with the least latency.
//
// The method is Gauss-Jordan elimination without row exchanges, two pivots at a time. For a pivot p
// with the column h, let v = h / sqrt(p), with 0 in the pivot's own row. Then v_i v_j is subtracted
// from each entry (i, j) of the later columns. The right-hand side counts as one more column, whose
// v_j is the pivot's right-hand side over sqrt(p). That clears the pivot's column both below and
// above it, so no back substitution is needed: at the end, an unknown is its right-hand side over
// its pivot. A pivot that is only rounding noise is dropped (pivot.h).
//
// The matrix is in registers. Lane l holds the rows l, l + 32, and so on. The columns go in pairs,
// which are dealt out to the warps. With two warps:
//
//   columns   0 1 | 2 3 | 4 5 | 6 7 | ...
//   warp       0     1     0     1
//   its pair   0     0     1     1
//
// Step s eliminates the columns 2s and 2s + 1:
//   1. The warp that holds them publishes them, with the right-hand side and with the v of the
//      step before. All warps then pass the step's only barrier.
//   2. Every thread applies the v of the step before to the pairs that it still holds.
//   3. Every thread factors the 2 x 2 block of pivots for itself, and computes its own rows of v.
//   4. It applies that v at once only to the right-hand side and to the next step's pair.
// This is the "look-ahead" of dense factorizations. The chain from one step to the next is 1, 3 and
// 4. Part 2 has most of the arithmetic, and runs while the square roots of part 3 are under way.
//
// Invariant: every update has the form v v^T, so the entries (i, j) and (j, i) of the remaining
// matrix have the same bits. That lets a pivot's column stand in for its row; see panel.cuh.
#pragma once

#include "lplb/common/part_barrier.cuh"
#include "lplb/dense/panel.cuh"

namespace lplb::dense {

// The caller's scratch in shared memory. Even and odd steps each have their own half, so a warp may
// publish the next step while another still reads this one.
template <int kMaxSize>
struct PairShared {
  struct alignas(16) Row {
    float2 pair;  // the row's entries in the step's two columns
    float rhs;
    // Until the row is a pivot, the value at or below which it is dropped. Then 1 / sqrt(pivot).
    float scale;
  };

  Row rows[2][round_up(kMaxSize, kWarpSize)];
  alignas(16) float2 factors[2][round_up(kMaxSize, kWarpSize)];  // the two v of the step before
};

// For a system of N rows. It runs on the last kWarps warps before thread kEnd.
template <int N, int kWarps, int kEnd, int kMaxSize>
class PairElimination {
  using Row = typename PairShared<kMaxSize>::Row;

 public:
  static constexpr int kThreads = kWarpSize * kWarps, kFirst = kEnd - kThreads;
  static constexpr int kRows = ceil_div(N, kWarpSize), kPairs = N / 2 / kWarps;  // of one thread

  static constexpr int kBarrierName = 1;  // 0 is the whole block's
  using Barrier = PartBarrier<kBarrierName, kThreads>;
  static_assert(kFirst >= 0 && N % (2 * kWarps) == 0);

  // `warp` is the warp's number in the block. A barrier must come between two solves on `shared`.
  __device__ __forceinline__ PairElimination(PairShared<kMaxSize>& shared, int warp)
      : shared_(shared), warp_(kWarps == 1 ? 0 : unsigned(warp - kFirst / kWarpSize) % kWarps) {}

  // `entries(i, j)` gives the entries (i, j) and (i, j + 1), which must be symmetric to the bit.
  // `diagonal_and_rhs(i)` gives the entry (i, i) and the right-hand side. The first warp calls
  // `take(i, unknown)` for each row.
  template <class Entries, class DiagonalAndRhs, class Take>
  __device__ __forceinline__ void solve(Entries entries, DiagonalAndRhs diagonal_and_rhs,
                                        Take take) {
    each_row([&](int r, int i) {
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair)
        pairs_[r][pair] = entries(min(i, N - 1), column(pair));
      const float2 side = diagonal_and_rhs(min(i, N - 1));
      next_[r] = {.pair = pairs_[r][0], .rhs = side.y, .scale = kPivotTolerance<float> * side.x};
    });
    // Registers cannot be indexed at run time. So the steps are grouped into unrolled rounds: in
    // round r, the next step's pair is number r of the warp that holds it.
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
  // Whether the steps within a round are unrolled too. With more rows, the compiler would put the
  // updates off until it runs out of registers.
  static constexpr bool kUnrolled = kRows == 1;

  // The Cholesky factor of the pivots' block, [a b; b c]. A "root" is one over a diagonal entry of
  // that factor, or 0 for a dropped pivot.
  struct PivotPair {
    // The second pivot is the determinant over a, so its root is sqrt(a) / sqrt(determinant). That
    // need not wait for the first root. If the first pivot is dropped, the second is just c.
    __device__ __forceinline__ PivotPair(Row top, Row bottom) {
      const float a = top.pair.x, b = bottom.pair.x, c = bottom.pair.y;
      first_root = quick_inverse_root_of(a, top.scale);
      below = b * first_root;
      const float with_first = quick_inverse_root_of(fmaf(a, c, -b * b), a * bottom.scale);
      const float alone = quick_inverse_root_of(c, bottom.scale);
      second_root = fmaf(with_first, a * first_root, a > top.scale ? 0.f : alone);
      of_rhs = factors_of({top.rhs, bottom.rhs});
    }

    // A row's entries of the two v, from its entries in the two columns.
    __device__ __forceinline__ float2 factors_of(float2 pair) const {
      const float first = __fmul_rn(pair.x, first_root);
      return {first, __fmul_rn(fmaf(-first, below, pair.y), second_root)};
    }

    // Updates a row's right-hand side, and returns its entries of the two v. `offset` is 0 for the
    // first pivot's row and 1 for the second's. `may_be_pivot` rules both out at compile time.
    __device__ __forceinline__ float2 eliminate(Row& row, int offset, bool may_be_pivot) const {
      if (may_be_pivot && offset == 0) {
        row.pair.x = 0.f;
        row.scale = first_root;
      }
      float2 v = factors_of(row.pair);
      if (may_be_pivot && offset == 1) {
        v.y = 0.f;
        row.scale = second_root;
      }
      row.rhs = subtract(row.rhs, v, of_rhs);
      return v;
    }

    float first_root;
    float below;  // the factor's entry below the diagonal
    float second_root;
    float2 of_rhs;  // factors_of() the two pivots' right-hand sides
  };

  // Calls `visit(r, i)` for this lane's rows. r is the row's place in the registers, i its number.
  template <class Visit>
  __device__ __forceinline__ static void each_row(Visit visit) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) visit(r, lane_id() + kWarpSize * r);
  }

  // The first column of one of this warp's pairs.
  __device__ __forceinline__ int column(int pair) const { return 2 * (warp_ + kWarps * pair); }

  __device__ __forceinline__ void take_step(int round, int step) {
    const int k = 2 * step;
    const bool has_next = round < kPairs;
    Row* const rows = shared_.rows[step & 1];
    float2* const factors = shared_.factors[step & 1];

    // 1. Publish the pair, and read it.
    if (warp_ == unsigned(step) % kWarps)
      each_row([&](int r, int i) {
        rows[i] = next_[r];
        if (has_next) factors[i] = factors_[r];
      });
    sync();
    const Row top = rows[k], bottom = rows[k + 1];
    // The two rows below the pivots stand in for the next pair's columns.
    const float2 next_rows[] = {rows[has_next ? k + 2 : 0].pair, rows[has_next ? k + 3 : 0].pair};
    if (kWarps > 1) each_row([&](int r, int i) { next_[r].pair = rows[i].pair; });

    // 2. Catch up with the step before. In step 0 there is none, and `factors_` is 0.
#pragma unroll
    for (int pair = kUnrolled && step == 0 ? kPairs : round; pair < kPairs; ++pair) {
      const float4 two = *reinterpret_cast<const float4*>(factors + column(pair));
      each_row([&](int r, int) {
        pairs_[r][pair] = subtract(pairs_[r][pair], factors_[r], {two.x, two.y}, {two.z, two.w});
      });
    }

    // 3 and 4. Every warp updates a pair, but only the next step's warp has the one that counts.
    const PivotPair pivots(top, bottom);
    each_row([&](int r, int i) {
      // The row in place r can be a pivot only in the steps 16 r to 16 r + 15.
      const bool may_be_pivot = (kWarps * round - 1) / 16 == r || kWarps * round / 16 == r;
      factors_[r] = pivots.eliminate(next_[r], i - k, may_be_pivot);
      if (has_next)
        next_[r].pair = subtract(pairs_[r][round], factors_[r], pivots.factors_of(next_rows[0]),
                                 pivots.factors_of(next_rows[1]));
    });
  }

  // An entry, less the products of its row's two v (`left`) with its column's (`right`).
  __device__ __forceinline__ static float subtract(float entry, float2 left, float2 right) {
    return fmaf(-left.y, right.y, fmaf(-left.x, right.x, entry));
  }

  __device__ __forceinline__ static float2 subtract(float2 pair, float2 left, float2 first,
                                                    float2 second) {
    return {subtract(pair.x, left, first), subtract(pair.y, left, second)};
  }

  __device__ __forceinline__ static void sync() {
    if constexpr (kThreads == kWarpSize)
      __syncwarp();
    else
      Barrier::sync();
  }

  PairShared<kMaxSize>& shared_;
  const int warp_;
  float2 pairs_[kRows][kPairs];  // this thread's part of the matrix, one step behind
  float2 factors_[kRows] = {};   // its rows of the last step's two v
  Row next_[kRows];              // up to date: the next step's pair, and the right-hand side
};

}  // namespace lplb::dense
