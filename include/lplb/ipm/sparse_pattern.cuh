// Finds the pattern of a balancing LP in a dense A, on one block.
//
// The leading rows are "splits" (an expert with several copies) and the others are "ranks". The
// last two columns (the peak, the artificial variable) may be full, but the peak has no entry in a
// split. Every other column has at most one entry in a split and one in a rank. The values may be
// anything. A rank is "linked" if it shares a column with a split, and else "lone". Among many
// ranks, the lone ones count as splits.
//
// Three phases end in a barrier each: warps mark the non-zeros; columns mark themselves in their
// rows, and find where the splits end; rows number their entries while columns mark their splits in
// their ranks. Then each column finds its own entries.
// Invariant: all that several threads write to one word are atomics, whose order changes no sum.
#pragma once

#include <cstdint>

#include "lplb/common/launch.cuh"
#include "lplb/common/reduce.cuh"
#include "lplb/ipm/problem.h"

namespace lplb::ipm {

// Thread t holds what there is to know of column t and of row t. The entries outside the last two
// columns are numbered so that those of a row are neighbours, in the order of their columns.
template <int kBlockThreads, int NC, int NV, int kMostRanks>
class SparsePattern {
  static constexpr int kRowWords = ceil_div(NC, 32), kColumnWords = ceil_div(NV, 32);
  static constexpr int kFewRanks = 64;  // up to this, lone ranks cost less as pivots

 public:
  static constexpr int kThreads = kBlockThreads, kRows = NC, kColumns = NV, kMaxRanks = kMostRanks;
  static constexpr int kSplitWords = min(+kRowWords, 4);
  static constexpr bool kFindsLoneRanks = NC > kFewRanks;
  static_assert(NC <= kThreads && NV <= kThreads && kMaxRanks <= 256);

  // A row's entries are padded to whole runs, which are read without a test for each entry. One
  // more is skipped, or all rows would start in the same banks.
  static constexpr int kRun = 4;
  // Where there is room, short rows have a place of their own, and need not ask for one.
  static constexpr int kOwnEntries = NC <= 96 ? 2 * kRun + 1 : 0;
  static constexpr int kFirstFreeEntry = kRun + kOwnEntries * NC;
  static constexpr int kMaxEntries =
      kFirstFreeEntry + 2 * NV + kRun * min(NC, kOwnEntries ? 2 * NV / kOwnEntries : NC);

  // An empty one is at the first run, which is all padding.
  struct Range {
    int begin, end;
  };

  struct alignas(16) RowSummary {
    Range entries;
    float peak, artificial;
  };

  struct Shared {
    uint32_t rows_of_column[kRowWords][32 * kColumnWords];
    uint32_t columns_of_row[kColumnWords][NC];
    uint32_t splits_of_rank[kSplitWords][kMaxRanks];
    uint32_t linked_ranks[kRowWords];  // by row
    RowSummary rows[NC];
    int splits, needed_splits, entry_count, link_count;
  };

  struct Column {
    int split = -1, rank = -1;                        // a split's number is its row
    float in_split = 1.f, in_rank = 0.f, cost = 0.f;  // its two values, and c
    float split_peak = 0.f, split_artificial = 0.f;   // the last two values of the split's row
    int split_entry = 0, rank_entry = 0;
    Range copies = {};  // the entries of its split
    bool first_of_split = false;
    bool first_of_link = false;  // no earlier column joins the same split and rank
  } column;

  struct Row {
    int rank = -1;
    bool is_split = false;
    float peak = 0.f, artificial = 0.f, rhs = 0.f;
    Range entries = {};
  } row;

  int splits, ranks;  // lone ranks are in neither count
  bool has_lone_ranks = false;
  float peak_cost, artificial_cost;

  // Every thread of the block calls, and gets the same answer. It waits for the previous kernel. No
  // barrier follows the last read of the shared memory.
  __device__ __forceinline__ bool find(Shared& s, const Problem<float>& problem) {
    const int t = threadIdx.x, nc = problem.nc, nv = problem.nv;
    clear(s, nc);
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (nv < 2) return false;
    mark_non_zeros(s, problem);
    const auto a = [&](int i, int j) { return problem.a[unsigned(i * nv + j)]; };
    if (t < nc) row.peak = a(t, nv - 2), row.artificial = a(t, nv - 1), row.rhs = problem.b[t];
    if (t < nv) column.cost = problem.c[t];
    peak_cost = problem.c[nv - 2], artificial_cost = problem.c[nv - 1];
    __syncthreads();

    int count = 0, first = NC, last = 0;
    float first_value = 0.f, last_value = 0.f;
    if (t < 32 * max(+kRowWords, +kColumnWords)) {
#pragma unroll
      for (int w = 0; w < kRowWords; ++w) {
        const uint32_t rows = t < nv - 2 ? s.rows_of_column[w][t] : 0;
        count += __popc(rows);
        // An empty word gives a bit past all rows, or before them.
        first = min<unsigned>(first, 32 * w | (bit_width(rows & -rows) - 1));
        last = max(last, 32 * w | (bit_width(rows) - 1));
      }
      if (count) {  // the values arrive while the barrier is passed
        first_value = a(first, t), last_value = a(last, t);
        atomicOr(&s.columns_of_row[t / 32u][first], 1u << t % 32u);
        atomicOr(&s.columns_of_row[t / 32u][last], 1u << t % 32u);
      }
      atomicMin(&s.splits, min(row.peak != 0.f ? t : +NC, count == 2 ? last : +NC));
      atomicMax(&s.needed_splits, count == 2 ? first + 1 : 0);
      if (kFindsLoneRanks && count == 2) atomicOr(&s.linked_ranks[last / 32], 1u << last % 32);
    }
    if (__syncthreads_or(count > 2)) return false;

    splits = s.splits, ranks = nc - splits;
    has_lone_ranks = kFindsLoneRanks && ranks > kFewRanks;
    if (has_lone_ranks) ranks = linked_before(s, NC);
    if (splits < s.needed_splits || ranks > kMaxRanks) return false;
    if (t < nc) row.rank = rank_of(s, t), row.is_split = row.rank < 0, number_row(s);
    if (count) {
      column.rank = rank_of(s, last);
      if (column.rank >= 0) column.in_rank = last_value;
      if (count == 2 || column.rank < 0) column.split = first, column.in_split = first_value;
      if (count == 2) atomicOr(&s.splits_of_rank[first / 32][column.rank], 1u << first % 32);
    }
    // SparseSystem divides by a column's value in its split and squares it: both must stay in
    // range.
    const float size = fabsf(column.in_split);
    if (__syncthreads_or(!(1e-9f < size && size < 1e9f))) return false;
    if (count) number_column(s, first, last);
    return true;
  }

 private:
  __device__ __forceinline__ static void clear(Shared& s, int nc) {
    const int t = threadIdx.x;
#pragma unroll
    for (int w = 0; w < kColumnWords; ++w)
      if (t < NC) s.columns_of_row[w][t] = 0;
#pragma unroll
    for (int w = 0; w < kSplitWords; ++w)
      if (t < kMaxRanks) s.splits_of_rank[w][t] = 0;
    if (t < kRowWords) s.linked_ranks[t] = 0;
    if (t == 0) {
      s.splits = min(nc - 1, 32 * kSplitWords);
      s.needed_splits = s.link_count = 0, s.entry_count = kFirstFreeEntry;
    }
  }

  // A warp takes 8 rows, and writes a byte for each column.
  __device__ __forceinline__ static void mark_non_zeros(Shared& s, const Problem<float>& problem) {
    const int nc = problem.nc, nv = problem.nv;
#pragma unroll 1
    for (int first = 0; first < 4 * kRowWords; first += kThreads / 32) {
      const int strip = first + threadIdx.x / 32;
      if (4 * kRowWords % (kThreads / 32) && strip >= 4 * kRowWords) break;
      // Clamped, not predicated: the compiler would otherwise wait for each load in turn.
      float values[8][kColumnWords];
#pragma unroll
      for (int r = 0; r < 8; ++r) {
        const unsigned start = min(8 * strip + r, nc - 1) * nv;
#pragma unroll
        for (int w = 0; w < kColumnWords; ++w)
          values[r][w] = problem.a[start + min(32 * w + lane_id(), nv - 1)];
      }
      const uint32_t real_rows = (1u << min(max(nc - 8 * strip, 0), 8)) - 1;
      uint32_t bits[kColumnWords] = {};
#pragma unroll
      for (int r = 0; r < 8; ++r)
#pragma unroll
        for (int w = 0; w < kColumnWords; ++w) bits[w] |= (values[r][w] != 0.f) << r;
#pragma unroll
      for (int w = 0; w < kColumnWords; ++w)
        reinterpret_cast<uint8_t*>(&s.rows_of_column[strip / 4u][32 * w + lane_id()])[strip % 4u] =
            bits[w] & real_rows;
    }
  }

  __device__ __forceinline__ static int linked_before(const Shared& s, int row) {
    int count = 0;
#pragma unroll
    for (int w = 0; w < kRowWords; ++w) count += __popc(s.linked_ranks[w] & bits_before(row, w));
    return count;
  }

  // -1 for a split.
  __device__ __forceinline__ int rank_of(const Shared& s, int row) const {
    if (!has_lone_ranks) return max(row - splits, -1);
    return s.linked_ranks[row / 32] >> row % 32 & 1 ? linked_before(s, row) : -1;
  }

  // One word of the set of all indices below `index`.
  __device__ __forceinline__ static uint32_t bits_before(int index, int word) {
    return __funnelshift_lc(~0u, 0u, max(index - 32 * word, 0));
  }

  // Where a row's entries lie may differ from run to run; their order, and so every sum, does not.
  __device__ __forceinline__ void number_row(Shared& s) {
    int count = 0;
#pragma unroll
    for (int w = 0; w < kColumnWords; ++w) count += __popc(s.columns_of_row[w][threadIdx.x]);
    count = round_up(count, kRun);
    int begin = count ? kRun + kOwnEntries * threadIdx.x : 0;
    if (count > kOwnEntries) begin = atomicAdd(&s.entry_count, count + 1);
    row.entries = {begin, begin + count};
    s.rows[threadIdx.x] = {row.entries, row.peak, row.artificial};
  }

  // The two rows are the same for a column with one entry.
  __device__ __forceinline__ void number_column(const Shared& s, int split_row, int rank_row) {
    const RowSummary split = s.rows[split_row];
    column.split_entry = split.entries.begin, column.rank_entry = s.rows[rank_row].entries.begin;
    uint32_t twins = 0;
#pragma unroll
    for (int w = 0; w < kColumnWords; ++w) {
      const uint32_t earlier = bits_before(threadIdx.x, w);
      const uint32_t in_split = s.columns_of_row[w][split_row] & earlier;
      const uint32_t in_rank = s.columns_of_row[w][rank_row] & earlier;
      column.split_entry += __popc(in_split), column.rank_entry += __popc(in_rank);
      twins |= in_split & in_rank;
    }
    if (column.split < 0) return;
    column.copies = split.entries;
    column.split_peak = split.peak, column.split_artificial = split.artificial;
    column.first_of_split = column.split_entry == split.entries.begin;
    column.first_of_link = column.rank >= 0 && !twins;
  }
};

}  // namespace lplb::ipm
