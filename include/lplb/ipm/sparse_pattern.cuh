// Recognizes the sparsity pattern of a balancing LP in a dense A, and indexes it, on one block.
//
//                copies       slacks    peak  artificial
//   expert 0  [  x  x  .  .   .  .  .    .       x  ]   a "split": the row of an expert
//   expert 1  [  .  .  x  x   .  .  .    .       x  ]   that has several copies
//   rank 0    [  x  .  x  .   x  .  .    x       x  ]
//   rank 1    [  .  x  .  x   .  x  .    x       x  ]
//   rank 2    [  .  .  .  .   .  .  x    x       x  ]   a lone rank
//
// The splits come first, and the other rows are "ranks". The last two columns may be full, except
// that the peak has no entry in a split. Every other column has at most one entry in a split and
// one in a rank. The values may be anything.
//
// A rank is "linked" if it shares such a column with a split, and else "lone". A lone rank can be
// eliminated in closed form, just as a split can. That pays only if there are many ranks, and then
// the lone ones are treated as splits.
//
// The index is in compressed sparse row form, and is built from bit sets. find() has four phases,
// with a barrier between them:
//   1. The warps read A, and record the rows in which each column has a non-zero.
//   2. Each column adds itself to the sets of its rows. All agree on where the splits end.
//   3. Each row gets a range of entries. Each column adds its split to the set of its rank.
//   4. Each column finds its own entry in each of its rows, by counting the earlier columns there.
//
// Invariant: threads that write to the same word use atomics. Their order can change where a row's
// entries lie, but not the order within the row. So every sum has the same bits on every run.
#pragma once

#include <cstdint>

#include "lplb/common/launch.cuh"
#include "lplb/common/reduce.cuh"
#include "lplb/ipm/problem.h"

namespace lplb::ipm {

// Lives in registers: thread t holds `column` t and `row` t. A has at most NC rows and NV columns.
template <int kBlockThreads, int NC, int NV, int kMostRanks>
class SparsePattern {
  static constexpr int kRowWords = ceil_div(NC, kWordBits), kColumnWords = ceil_div(NV, kWordBits);
  // Up to this many ranks, it is faster to eliminate the lone ones with the others.
  static constexpr int kFewRanks = 64;
  // SparseSystem divides by a column's value in its split, and squares it. Outside of this range,
  // a float could overflow.
  static constexpr float kLeastInSplit = 1e-9f, kMostInSplit = 1e9f;

 public:
  static constexpr int kThreads = kBlockThreads, kRows = NC, kColumns = NV, kMaxRanks = kMostRanks;
  static constexpr int kSplitWords = min(+kRowWords, 4), kMaxSplits = kWordBits * kSplitWords;
  static constexpr bool kFindsLoneRanks = NC > kFewRanks;
  // The warps from this thread on are "spare": they hold neither a column nor a row.
  static constexpr int kFirstSpare = round_up(max(NC, NV), kWarpSize);
  static_assert(NC <= kThreads && NV <= kThreads && kMaxRanks <= 256);

  // A row's entries are padded with zeros to whole chunks, so that a chunk can be read with no test
  // for each entry. The first chunk of the array belongs to no row, and is all padding.
  static constexpr int kChunk = 4;
  // If there is room, each row has two chunks reserved, and only a longer row must allocate. One
  // entry is skipped after each row, or all rows would start in the same banks of shared memory.
  static constexpr int kReservedEntries = NC <= 96 ? 2 * kChunk + 1 : 0;
  static constexpr int kFirstFreeEntry = kChunk + kReservedEntries * NC;
  // A column has up to two entries, and a row that allocates wastes up to a chunk.
  static constexpr int kMaxEntries =
      kFirstFreeEntry + 2 * NV +
      kChunk * min(NC, kReservedEntries ? 2 * NV / kReservedEntries : NC);

  // A row's entries. An empty range begins at 0, so reading a chunk there gives zeros.
  struct Range {
    int begin, end;
  };

  struct alignas(16) RowSummary {
    Range entries;
    float peak, artificial;
  };

  struct Shared {
    // Bit sets. The first index is the word of 32 bits.
    uint32_t rows_of_column[kRowWords][kWordBits * kColumnWords];
    uint32_t columns_of_row[kColumnWords][NC];
    uint32_t splits_of_rank[kSplitWords][kMaxRanks];
    uint32_t linked_ranks[kRowWords];  // by row
    RowSummary rows[NC];
    int splits;         // the most leading rows that can be splits
    int needed_splits;  // the least number of them that must be
    int entry_count;    // allocated so far
    int link_count;     // for Links

    __device__ __forceinline__ bool share_a_split(int rank, int other_rank) const {
      uint32_t common = 0;
#pragma unroll
      for (int w = 0; w < kSplitWords; ++w)
        common |= splits_of_rank[w][rank] & splits_of_rank[w][other_rank];
      return common != 0;
    }
  };

  struct Column {
    int split = -1, rank = -1;                        // -1 for none. A split's number is its row
    float in_split = 1.f, in_rank = 0.f, cost = 0.f;  // its two values in A, and its value in c
    float split_peak = 0.f, split_artificial = 0.f;   // the last two values of the split's row
    int split_entry = 0, rank_entry = 0;              // the places of its two entries
    Range copies = {};                                // the entries of its split
    bool first_of_split = false;
    bool first_of_link = false;  // no earlier column joins the same split and rank
  } column;

  struct Row {
    int rank = -1;  // its number among the ranks, or -1 for a split
    bool is_split = false;
    float peak = 0.f, artificial = 0.f, rhs = 0.f;  // its last two values in A, and its value in b
    Range entries = {};
  } row;

  int splits, ranks;  // lone ranks that are treated as splits are in neither count
  bool has_lone_ranks = false;
  float peak_cost, artificial_cost;

  // Returns whether A has the pattern. Every thread of the block calls, and gets the same answer.
  // It waits for the previous kernel. No barrier follows its last read of `shared`.
  __device__ __forceinline__ bool find(Shared& shared, const Problem<float>& problem) {
    const int t = threadIdx.x, nc = problem.nc, nv = problem.nv;
    clear(shared, nc);
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (nv < 2) return false;

    // Phase 1: read A, b and c.
    mark_non_zeros(shared, problem);
    const auto a = [&](int i, int j) { return problem.a[unsigned(i * nv + j)]; };
    if (t < nc) {
      row.peak = a(t, nv - 2);
      row.artificial = a(t, nv - 1);
      row.rhs = problem.b[t];
    }
    if (t < nv) column.cost = problem.c[t];
    peak_cost = problem.c[nv - 2];
    artificial_cost = problem.c[nv - 1];
    __syncthreads();

    // Phase 2: this column has `count` non-zeros, from row `first` to row `last`.
    int count = 0, first = NC, last = 0;
    float first_value = 0.f, last_value = 0.f;
    if (t < kWordBits * max(+kRowWords, +kColumnWords)) {
#pragma unroll
      for (int w = 0; w < kRowWords; ++w) {
        const uint32_t rows = t < nv - 2 ? shared.rows_of_column[w][t] : 0;
        count += __popc(rows);
        // An empty word gives -1, which the unsigned minimum and the signed maximum both ignore.
        first = min<unsigned>(first, kWordBits * w | (bit_width(rows & -rows) - 1));
        last = max(last, kWordBits * w | (bit_width(rows) - 1));
      }
      if (count) {
        // These loads are not needed before phase 3, so the barrier hides their latency.
        first_value = a(first, t);
        last_value = a(last, t);
        const uint32_t word = threadIdx.x / kWordBits, bit = 1u << threadIdx.x % kWordBits;
        atomicOr(&shared.columns_of_row[word][first], bit);
        atomicOr(&shared.columns_of_row[word][last], bit);
      }
      // A row with a value for the peak is a rank. Of a column's two rows, the first must be a
      // split and the second a rank.
      atomicMin(&shared.splits, min(row.peak != 0.f ? t : +NC, count == 2 ? last : +NC));
      atomicMax(&shared.needed_splits, count == 2 ? first + 1 : 0);
      if (kFindsLoneRanks && count == 2)
        atomicOr(&shared.linked_ranks[last / kWordBits], 1u << last % kWordBits);
    }
    if (__syncthreads_or(count > 2)) return false;

    // Phase 3: tell the ranks from the splits, and allocate the rows' entries.
    splits = shared.splits;
    ranks = nc - splits;
    has_lone_ranks = kFindsLoneRanks && ranks > kFewRanks;
    if (has_lone_ranks) ranks = linked_before(shared, NC);
    if (splits < shared.needed_splits || ranks > kMaxRanks) return false;
    if (t < nc) {
      row.rank = rank_of(shared, t);
      row.is_split = row.rank < 0;
      allocate_row(shared);
    }
    if (count) {
      column.rank = rank_of(shared, last);
      if (column.rank >= 0) column.in_rank = last_value;
      if (count == 2 || column.rank < 0) {
        column.split = first;
        column.in_split = first_value;
      }
      if (count == 2)
        atomicOr(&shared.splits_of_rank[first / kWordBits][column.rank], 1u << first % kWordBits);
    }
    const float size = fabsf(column.in_split);
    if (__syncthreads_or(!(kLeastInSplit < size && size < kMostInSplit))) return false;

    // Phase 4.
    if (count) locate_column(shared, first, last);
    return true;
  }

 private:
  __device__ __forceinline__ static void clear(Shared& shared, int nc) {
    const int t = threadIdx.x;
#pragma unroll
    for (int w = 0; w < kColumnWords; ++w)
      if (t < NC) shared.columns_of_row[w][t] = 0;
#pragma unroll
    for (int w = 0; w < kSplitWords; ++w)
      if (t < kMaxRanks) shared.splits_of_rank[w][t] = 0;
    if (t < kRowWords) shared.linked_ranks[t] = 0;
    if (t == 0) {
      shared.splits = min(nc - 1, +kMaxSplits);
      shared.needed_splits = shared.link_count = 0;
      shared.entry_count = kFirstFreeEntry;
    }
  }

  // Fills rows_of_column. A warp takes a strip of 8 rows, which is one byte of each column's set.
  __device__ __forceinline__ static void mark_non_zeros(Shared& shared,
                                                        const Problem<float>& problem) {
    const int nc = problem.nc, nv = problem.nv;
#pragma unroll 1
    for (int first = 0; first < 4 * kRowWords; first += kThreads / kWarpSize) {
      const int strip = first + threadIdx.x / kWarpSize;
      if (4 * kRowWords % (kThreads / kWarpSize) && strip >= 4 * kRowWords) break;
      // Indices past the matrix are clamped and not skipped. With a branch, the compiler would wait
      // for each load before it starts the next.
      float values[8][kColumnWords];
#pragma unroll
      for (int r = 0; r < 8; ++r) {
        const unsigned start = min(8 * strip + r, nc - 1) * nv;
#pragma unroll
        for (int w = 0; w < kColumnWords; ++w)
          values[r][w] = problem.a[start + min(kWarpSize * w + lane_id(), nv - 1)];
      }
      const uint32_t real_rows = (1u << min(max(nc - 8 * strip, 0), 8)) - 1;
      uint32_t bits[kColumnWords] = {};
#pragma unroll
      for (int r = 0; r < 8; ++r)
#pragma unroll
        for (int w = 0; w < kColumnWords; ++w) bits[w] |= (values[r][w] != 0.f) << r;
#pragma unroll
      for (int w = 0; w < kColumnWords; ++w)
        reinterpret_cast<uint8_t*>(
            &shared.rows_of_column[strip / 4u][kWarpSize * w + lane_id()])[strip % 4u] =
            bits[w] & real_rows;
    }
  }

  // How many of the rows before `row` are linked ranks.
  __device__ __forceinline__ static int linked_before(const Shared& shared, int row) {
    int count = 0;
#pragma unroll
    for (int w = 0; w < kRowWords; ++w)
      count += __popc(shared.linked_ranks[w] & bits_before(row, w));
    return count;
  }

  // A row's number among the ranks, or -1 if it is treated as a split.
  __device__ __forceinline__ int rank_of(const Shared& shared, int row) const {
    if (!has_lone_ranks) return max(row - splits, -1);
    const bool is_linked = shared.linked_ranks[row / kWordBits] >> row % kWordBits & 1;
    return is_linked ? linked_before(shared, row) : -1;
  }

  // One word of the set of all indices below `index`.
  __device__ __forceinline__ static uint32_t bits_before(int index, int word) {
    return __funnelshift_lc(~0u, 0u, max(index - kWordBits * word, 0));
  }

  // Gives this thread's row its range of entries, and publishes it for the row's columns.
  __device__ __forceinline__ void allocate_row(Shared& shared) {
    int count = 0;
#pragma unroll
    for (int w = 0; w < kColumnWords; ++w) count += __popc(shared.columns_of_row[w][threadIdx.x]);
    count = round_up(count, kChunk);
    int begin = count ? kChunk + kReservedEntries * threadIdx.x : 0;
    if (count > kReservedEntries) begin = atomicAdd(&shared.entry_count, count + 1);
    row.entries = {begin, begin + count};
    shared.rows[threadIdx.x] = {row.entries, row.peak, row.artificial};
  }

  // Finds this thread's column among the entries of its two rows. They are the same row if the
  // column has one non-zero.
  __device__ __forceinline__ void locate_column(const Shared& shared, int split_row, int rank_row) {
    const RowSummary split = shared.rows[split_row];
    column.split_entry = split.entries.begin;
    column.rank_entry = shared.rows[rank_row].entries.begin;
    uint32_t earlier_in_both = 0;
#pragma unroll
    for (int w = 0; w < kColumnWords; ++w) {
      const uint32_t earlier = bits_before(threadIdx.x, w);
      const uint32_t in_split = shared.columns_of_row[w][split_row] & earlier;
      const uint32_t in_rank = shared.columns_of_row[w][rank_row] & earlier;
      column.split_entry += __popc(in_split);
      column.rank_entry += __popc(in_rank);
      earlier_in_both |= in_split & in_rank;
    }
    if (column.split < 0) return;
    column.copies = split.entries;
    column.split_peak = split.peak;
    column.split_artificial = split.artificial;
    column.first_of_split = column.split_entry == split.entries.begin;
    column.first_of_link = column.rank >= 0 && !earlier_in_both;
  }
};

}  // namespace lplb::ipm
