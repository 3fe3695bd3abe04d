// Finds the pattern of a balancing LP in a dense A.
//
// The leading rows are "groups" (one an expert) and the others are "ranks". The last two columns
// (the peak, the artificial variable) may be full, but the peak has no entry in a group. Every
// other column has at most one entry in a group and one in a rank. The values may be anything.
#pragma once

#include <cstdint>

#include "lplb/common/reduce.cuh"
#include "lplb/ipm/problem.h"

namespace lplb::ipm {

// Thread t holds what there is to know of column t and of row t. The entries outside the last two
// columns are numbered so that those of a row are neighbours, in the order of their columns.
template <int kThreads, int NC, int NV, int kMaxRanks>
class SparsePattern {
  static constexpr int kRowWords = ceil_div(NC, 32), kColumnWords = ceil_div(NV, 32);
  static_assert(NC <= kThreads && NV <= kThreads && kMaxRanks <= 256);

 public:
  static constexpr int kGroupWords = kRowWords < 4 ? kRowWords : 4;

  // A row's entries are padded to whole runs, which are read without a test for each entry. One
  // more is skipped, or all rows would start in the same banks.
  static constexpr int kRun = 4, kMaxEntries = kRun + 2 * (NV - 2) + kRun * NC;

  // An empty one is at the first run, which is all padding.
  struct Range {
    int begin = 0, end = 0;
  };

  struct Shared {
    uint32_t rows_of_column[kRowWords][32 * kColumnWords];
    uint32_t columns_of_row[kColumnWords][NC];
    uint32_t groups_of_rank[kGroupWords][kMaxRanks];
    int2 entries_of_row[NC];
    uchar2 links[kMaxRanks * (kMaxRanks - 1) / 2];  // the pairs of ranks that share a group
    int groups, needed_groups, entry_count, link_count;
  };

  struct Column {
    int group = -1, rank = -1;
    float in_group = 1.f, in_rank = 0.f;  // its two values
    float group_artificial = 0.f;         // the last value of the group's row
    int group_entry = 0, rank_entry = 0;
    Range members;               // the entries of its group
    bool first_of_link = false;  // no earlier column joins the same group and rank
  } column;

  struct Row {
    float peak = 0.f, artificial = 0.f;
    Range entries;
  } row;

  int groups, ranks, links;

  // Every thread of the block calls, and gets the same answer. No barrier follows the last read of
  // the shared memory.
  __device__ __forceinline__ bool find(Shared& s, const Problem<float>& problem) {
    const int t = threadIdx.x, nc = problem.nc, nv = problem.nv;
    if (nv < 2) return false;
    if (t < nc) row.peak = problem.a[t * nv + nv - 2], row.artificial = problem.a[t * nv + nv - 1];
    mark_non_zeros(s, problem);
    __syncthreads();

    int count = 0, first = NC, last = 0;
#pragma unroll
    for (int w = 0; w < kRowWords; ++w) {
      const uint32_t rows = t < nv - 1 ? s.rows_of_column[w][t] : 0;
      count += __popc(rows);
      if (rows) first = min(first, 32 * w + __ffs(rows) - 1), last = 32 * w + 31 - __clz(rows);
    }
    const int first_rank = t == nv - 2 ? first : count == 2 ? last : NC;
    if (t == nv - 2) count = 0;
    if (warp_id() < kColumnWords) {
      const int at_most = __reduce_min_sync(kFullWarp, first_rank);
      const int at_least = __reduce_max_sync(kFullWarp, count == 2 ? first + 1 : 0);
      if (lane_id() == 0) atomicMin(&s.groups, at_most), atomicMax(&s.needed_groups, at_least);
    }
    if (__syncthreads_or(count > 2)) return false;
    groups = s.groups, ranks = nc - groups;
    if (groups < s.needed_groups || ranks > kMaxRanks) return false;

    if (count && first < groups) {
      column.group = first;
      column.in_group = problem.a[first * nv + t];
      column.group_artificial = problem.a[first * nv + nv - 1];
      atomicOr(&s.columns_of_row[t / 32][first], 1u << t % 32);
    }
    if (count && last >= groups) {
      column.rank = last - groups;
      column.in_rank = problem.a[last * nv + t];
      atomicOr(&s.columns_of_row[t / 32][last], 1u << t % 32);
      if (count == 2) atomicOr(&s.groups_of_rank[first / 32][column.rank], 1u << first % 32);
    }
    __syncthreads();

    number_rows(s, nc);
    list_links(s);
    // SparseSystem divides by a column's value in its group and squares it: both must stay in
    // range.
    const float size = fabsf(column.in_group);
    if (__syncthreads_or(!(1e-9f < size && size < 1e9f))) return false;
    links = s.link_count;
    number_column(s);
    return true;
  }

 private:
  // A warp takes 8 rows, and writes a byte for each column. Also clears what find() gathers.
  __device__ __forceinline__ static void mark_non_zeros(Shared& s, const Problem<float>& problem) {
    const int t = threadIdx.x, nc = problem.nc, nv = problem.nv;
    for (int strip = warp_id(); strip < 4 * kRowWords; strip += kThreads / 32) {
      // Clamped, not predicated: there are too few predicates to have all these loads in flight.
      float values[8][kColumnWords];
#pragma unroll
      for (int r = 0; r < 8; ++r)
#pragma unroll
        for (int w = 0; w < kColumnWords; ++w)
          values[r][w] =
              problem
                  .a[unsigned(min(8 * strip + r, nc - 1) * nv + min(32 * w + lane_id(), nv - 1))];
      const uint32_t real_rows = (1u << min(max(nc - 8 * strip, 0), 8)) - 1;
      uint32_t bits[kColumnWords] = {};
#pragma unroll
      for (int r = 0; r < 8; ++r)
#pragma unroll
        for (int w = 0; w < kColumnWords; ++w) bits[w] |= (values[r][w] != 0.f) << r;
#pragma unroll
      for (int w = 0; w < kColumnWords; ++w)
        reinterpret_cast<uint8_t*>(&s.rows_of_column[strip / 4][32 * w + lane_id()])[strip % 4] =
            bits[w] & real_rows;
    }
#pragma unroll
    for (int w = 0; w < kColumnWords; ++w)
      if (t < NC) s.columns_of_row[w][t] = 0;
#pragma unroll
    for (int w = 0; w < kGroupWords; ++w)
      if (t < kMaxRanks) s.groups_of_rank[w][t] = 0;
    if (t == 0) {
      s.groups = min(nc - 1, 32 * kGroupWords);
      s.needed_groups = s.link_count = 0, s.entry_count = kRun;
    }
  }

  // Where a row's entries lie may differ from run to run; their order, and so every sum, does not.
  __device__ __forceinline__ void number_rows(Shared& s, int nc) {
    if (threadIdx.x >= nc) return;
    int count = 0;
#pragma unroll
    for (int w = 0; w < kColumnWords; ++w) count += __popc(s.columns_of_row[w][threadIdx.x]);
    count = round_up(count, kRun);
    const int begin = count ? atomicAdd(&s.entry_count, count + 1) : 0;
    row.entries = {begin, begin + count};
    s.entries_of_row[threadIdx.x] = {begin, begin + count};
  }

  // The last warps start, since the first ones number the rows. A thread tries 8 partners of a
  // rank.
  __device__ __forceinline__ void list_links(Shared& s) const {
    static_assert(kMaxRanks % 8 == 0);
    constexpr int kRuns = kMaxRanks / 8;
    for (int job = kThreads - 1 - threadIdx.x; job < ranks * kRuns; job += kThreads) {
      const int rank = job / kRuns, first = job % kRuns * 8;
      if (first >= rank) continue;
      uint32_t partners = 0;
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        uint32_t common = 0;
#pragma unroll
        for (int w = 0; w < kGroupWords; ++w)
          common |= s.groups_of_rank[w][rank] & s.groups_of_rank[w][first + k];
        partners |= (common != 0 && first + k < rank) << k;
      }
      if (!partners) continue;
      int at = atomicAdd(&s.link_count, __popc(partners));
      for (; partners; partners &= partners - 1)
        s.links[at++] = make_uchar2(rank, first + __ffs(partners) - 1);
    }
  }

  __device__ __forceinline__ void number_column(const Shared& s) {
    if (column.group < 0 && column.rank < 0) return;
    const int t = threadIdx.x, group_row = max(column.group, 0);
    const int rank_row = groups + max(column.rank, 0);
    const int2 members = s.entries_of_row[group_row];
    column.group_entry = members.x, column.rank_entry = s.entries_of_row[rank_row].x;
    uint32_t twins = 0;
#pragma unroll
    for (int w = 0; w < kColumnWords; ++w) {
      const uint32_t earlier = w < t / 32 ? ~0u : w == t / 32 ? (1u << t % 32) - 1 : 0;
      const uint32_t in_group = s.columns_of_row[w][group_row] & earlier;
      const uint32_t in_rank = s.columns_of_row[w][rank_row] & earlier;
      column.group_entry += __popc(in_group), column.rank_entry += __popc(in_rank);
      twins |= in_group & in_rank;
    }
    if (column.group >= 0) column.members = {members.x, members.y};
    column.first_of_link = column.group >= 0 && column.rank >= 0 && !twins;
  }
};

}  // namespace lplb::ipm
