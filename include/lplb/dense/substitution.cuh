// Forward substitution by one block: a thread a row for one right-hand side, and a lane a column
// for many. Whatever the upper triangle holds has no effect.
//
// A warp owns some rows of the right-hand side, in registers. In its turn it solves them and
// publishes the unknowns. After one barrier, the later warps subtract those.
#pragma once

#include "lplb/common/arena.h"
#include "lplb/common/matrix_view.h"
#include "lplb/common/reduce.cuh"

namespace lplb::dense {

// Up to this many right-hand sides are faster one at a time.
constexpr int kFewColumns = 2;

// Thread i < n gives its right-hand side and one over its diagonal, and gets unknown i. Whole warps
// call `load(j0, row)` for the 32 coefficients from column j0 on. `solution` is shared scratch of
// round_up(n, 32). A barrier must come before its next use.
// If n is known to be at most 32, the loads fill the waits for the shuffles.
template <bool kOneWarp = false, class T, class Load>
__device__ __forceinline__ T substitute_vector(int n, T rest, T inverse_diagonal, T* solution,
                                               Load load) {
  const int first_row = 32 * warp_id();
#pragma unroll 1
  for (int j0 = 0; j0 < n; j0 += 32) {
    T row[32];
    const bool waits = !kOneWarp && j0 < first_row && first_row < n;
    if (waits || j0 == first_row) load(j0, row);
    if (j0 == first_row) {
#pragma unroll
      for (int j = 0; j < 31; ++j) {
        const T unknown = __shfl_sync(kFullWarp, rest * inverse_diagonal, j);
        if (j < lane_id()) rest -= row[j] * unknown;
      }
      solution[threadIdx.x] = rest *= inverse_diagonal;
    }
    if (kOneWarp || j0 + 32 >= n) break;
    __syncthreads();
    if (waits) {
      T sum = 0;  // on its own, or each small term would be rounded to the size of `rest`
#pragma unroll
      for (int j = 0; j < 32; ++j) sum += row[j] * solution[j0 + j];
      rest -= sum;
    }
  }
  return rest;
}

// A `load` for substitute_vector(), by which each thread reads its own row.
template <class T, class View>
__device__ __forceinline__ void load_own_row(View lower, int n, int j0, T (&row)[32]) {
  const int i = min(int(threadIdx.x), n - 1);
#pragma unroll
  for (int j = 0; j < 32; ++j) row[j] = lower(i, min(j0 + j, i));
}

// Solves for up to 32 columns. A warp keeps a strip of 16 rows of them in registers, and subtracts
// each earlier strip as soon as that is solved.
template <class T>
class StripSubstitution {
 public:
  static constexpr int kRows = 16, kMaxWarps = 16;

  LPLB_HOST_DEVICE static int threads_for(int n) {
    return 32 * min(ceil_div(n, kRows), +kMaxWarps);
  }

  LPLB_HOST_DEVICE StripSubstitution(Arena& shared, int threads)
      : tiles_(shared.take<Tile>(threads / 32)), solved_(shared.take<Solved>(threads ? 2 : 0)) {}

  // Every thread of the block calls. `x` may be `b`. Ends with a barrier.
  template <class Lower, class InverseDiagonal, class B, class X>
  __device__ __forceinline__ void solve(Lower lower, InverseDiagonal inverse_diagonal, B b, X x,
                                        int n, int columns) const {
    const int warps = blockDim.x / 32, strips = ceil_div(n, kRows);
    const int column = min(lane_id(), columns - 1);
    Tile& tile = tiles_[warp_id()];
#pragma unroll 1
    for (int first = 0; first < strips; first += warps) {
      const int mine = first + warp_id(), i0 = kRows * mine;
      const bool has_rows = mine < strips;
      T rest[kRows], fetched[kFetched];
      if (has_rows) {
        fetch(lower, n, i0, 0, fetched);
#pragma unroll
        for (int i = 0; i < kRows; ++i)
          rest[i] = i0 + i < n && lane_id() < columns ? b(i0 + i, column) : T(0);
        if (lane_id() < kRows)
          tile.inverse_diagonal[lane_id()] = inverse_diagonal(min(i0 + lane_id(), n - 1));
      }
#pragma unroll 1
      for (int strip = 0; strip < min(first + warps, strips); ++strip) {
        const bool waits = has_rows && strip < mine;
        Solved& solved = solved_[strip % 2];
        if (waits || strip == mine) stage(fetched, tile);
        if (waits) fetch(lower, n, i0, kRows * (strip + 1), fetched);
        if (strip == mine) {
          solve_tile(tile, rest);
#pragma unroll
          for (int i = 0; i < kRows; ++i) {
            solved[i][lane_id()] = rest[i];
            if (i0 + i < n && lane_id() < columns) x(i0 + i, column) = rest[i];
          }
        } else if (strip < first && warp_id() == 0) {
#pragma unroll
          for (int i = 0; i < kRows; ++i) solved[i][lane_id()] = x(kRows * strip + i, column);
        }
        __syncthreads();
        if (waits) subtract(tile, solved, rest);
      }
    }
  }

 private:
  static constexpr int kFetched = kRows * kRows / 32;
  using Solved = T[kRows][32];

  struct alignas(16) Tile {
    T entries[kRows][kRows], inverse_diagonal[kRows];
  };

  template <class Lower>
  __device__ __forceinline__ static void fetch(Lower lower, int n, int i0, int j0,
                                               T (&fetched)[kFetched]) {
#pragma unroll
    for (int r = 0; r < kFetched; ++r) {
      const int i = i0 + 2 * r + lane_id() / kRows, j = j0 + lane_id() % kRows;
      fetched[r] = j < i && i < n ? lower(i, j) : T(0);
    }
  }

  __device__ __forceinline__ static void stage(const T (&fetched)[kFetched], Tile& tile) {
    __syncwarp();
#pragma unroll
    for (int r = 0; r < kFetched; ++r)
      tile.entries[2 * r + lane_id() / kRows][lane_id() % kRows] = fetched[r];
    __syncwarp();
  }

  __device__ __forceinline__ static void solve_tile(const Tile& tile, T (&rest)[kRows]) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int j = 0; j < i; ++j) rest[i] -= tile.entries[i][j] * rest[j];
      rest[i] *= tile.inverse_diagonal[i];
    }
  }

  __device__ __forceinline__ static void subtract(const Tile& tile, const Solved& solved,
                                                  T (&rest)[kRows]) {
    T unknowns[kRows];
#pragma unroll
    for (int j = 0; j < kRows; ++j) unknowns[j] = solved[j][lane_id()];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      T sum = 0;
#pragma unroll
      for (int j = 0; j < kRows; ++j) sum += tile.entries[i][j] * unknowns[j];
      rest[i] -= sum;
    }
  }

  Tile* tiles_;
  Solved* solved_;
};

}  // namespace lplb::dense
