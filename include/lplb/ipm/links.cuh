// The ranks' matrix of SparseSystem, and the sums that fill it off the diagonal.
//
// Eliminating a split g gives each of its ranks r a "coupling" U[g][r], and subtracts
// U[g][r] U[g][s] from the entry (r, s). So that entry is 0 unless the two ranks share a split.
// Such a pair of ranks is a "link", and there are few. They are listed once, and each gets a thread
// as its owner. In each step, the owner sums its link's terms, and writes both triangles. This
// gathers where a split could scatter, and so needs no atomic on a float.
//
// The memory is the caller's. It must put a barrier between the constructor and find_own(), and
// between couple() and sum().
//
// Invariant: a link's terms are added in the order of their splits, whichever thread owns it.
#pragma once

#include "lplb/common/reduce.cuh"

namespace lplb::ipm {

// The shared memory that Links needs for `size` ranks: the matrix, the couplings and the list.
LPLB_HOST_DEVICE constexpr int link_bytes(int size, int splits) {
  return sizeof(float) * ((size + 1) * (size + 4) + (splits + 1) * size) +
         sizeof(uchar2) * size * size / 2;
}

// For up to N ranks. The spare warps' threads own the links. kByQuads says that the solver's
// lanes read their rows of the matrix four floats at a time, and not two.
template <class Pattern, int N, bool kByQuads>
class Links {
  static constexpr int kThreads = Pattern::kThreads;
  static constexpr int kOwners = kThreads - Pattern::kFirstSpare;
  static constexpr int kStride = N + (kByQuads ? 4 : 2);  // padded to avoid bank conflicts
  static constexpr int kCachedSplits = 4;                 // a byte each, in one register
  static constexpr int kPairs = N * N / 2;
  static constexpr int kMatrixQuads = ceil_div((N + 1) * kStride, 4);

  // The couplings follow this struct: a row of N for each split, and then one row of zeros.
  struct alignas(16) Memory {
    float matrix[N + 1][kStride];      // the last row and the padding stay zeros
    alignas(16) uchar2 links[kPairs];  // two ranks each
  };

 public:
  // Lists the links, and zeros the matrix. Every thread of the block calls.
  __device__ __forceinline__ Links(void* memory, typename Pattern::Shared& shared,
                                   const Pattern& pattern)
      : memory_(*static_cast<Memory*>(memory)), shared_(shared), pattern_(pattern) {
    list_links();
#pragma unroll
    for (int i = 0; i < kMatrixQuads; i += kThreads)
      if (i + threadIdx.x < kMatrixQuads) static_cast<float4*>(memory)[i + threadIdx.x] = {};
    if (threadIdx.x < N) couplings(pattern.splits)[threadIdx.x] = 0.f;
  }

  // This and sum() are for the owners alone.
  //
  // Most threads own one link at most, and most links have few splits. Such a link is cached in
  // registers. Unused bytes of the cache name the row of zeros, so that sum() needs no test.
  __device__ __forceinline__ void find_own() {
    link_count_ = shared_.link_count;
    if (first_owned() >= link_count_) return;
    cached_link_ = memory_.links[first_owned()];
    cached_splits_ = pattern_.splits * 0x01010101u;
    int count = 0;
    each_common_split(cached_link_, [&](int split) {
      cached_splits_ = cached_splits_ << 8 | split;
      ++count;
    });
    has_cached_link_ = count <= kCachedSplits;
  }

  __device__ __forceinline__ auto& matrix() const { return memory_.matrix; }

  // Publishes U for this thread's column. Of the columns that join one split and one rank, only
  // the first calls.
  __device__ __forceinline__ void couple(float coupling) const {
    couplings(pattern_.column.split)[pattern_.column.rank] = coupling;
  }

  // Writes the matrix's entries for this thread's links: the cached one, and then any others.
  __device__ __forceinline__ void sum() const {
    if (first_owned() >= link_count_) return;
    if (has_cached_link_)
      sum_link(cached_link_, [&](auto visit) {
#pragma unroll
        for (int shift = 24; shift >= 0; shift -= 8) visit(cached_splits_ >> shift & 255);
      });
#pragma unroll 1
    for (int at = first_owned() + (has_cached_link_ ? kOwners : 0); at < link_count_;
         at += kOwners) {
      const uchar2 link = memory_.links[at];
      sum_link(link, [&](auto visit) { each_common_split(link, visit); });
    }
  }

 private:
  // The last warp gets its links last, since it also updates the last two columns.
  __device__ __forceinline__ int first_owned() const { return threadIdx.x - Pattern::kFirstSpare; }

  __device__ __forceinline__ float* couplings(int split) const {
    return reinterpret_cast<float*>(&memory_ + 1) + split * N;
  }

  // Tests each pair of ranks for a common split. With the ranks on a ring, each is paired with the
  // N / 2 that follow it. That names the N / 2 opposite pairs twice, so the last jobs are skipped.
  __device__ __forceinline__ void list_links() const {
    constexpr int kRounds = ceil_div(kPairs, kThreads);
    const auto pair_of = [](unsigned job) {
      return make_uchar2(job % N, (job % N + job / N + 1) % N);
    };
    const auto job_in = [](int round) { return kThreads * (round + 1) - 1 - threadIdx.x; };
    uint32_t linked = 0;  // a bit for each of this thread's jobs
#pragma unroll(min(+kRounds, 4))
    for (int round = 0; round < kRounds; ++round) {
      const uchar2 pair = pair_of(job_in(round));
      linked |= (shared_.share_a_split(pair.x, pair.y) && job_in(round) < kPairs - N / 2) << round;
    }
    if (!linked) return;
    int at = atomicAdd(&shared_.link_count, kRounds == 1 ? 1 : __popc(linked));
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      if (linked >> round & 1) memory_.links[at++] = pair_of(job_in(round));
  }

  template <class Visit>
  __device__ __forceinline__ void each_common_split(uchar2 link, Visit visit) const {
    uint32_t common[Pattern::kSplitWords];
#pragma unroll
    for (int w = 0; w < Pattern::kSplitWords; ++w)
      common[w] = shared_.splits_of_rank[w][link.x] & shared_.splits_of_rank[w][link.y];
#pragma unroll
    for (int w = 0; w < Pattern::kSplitWords; ++w)
#pragma unroll 1
      for (; common[w]; common[w] &= common[w] - 1) visit(kWordBits * w + __ffs(common[w]) - 1);
  }

  template <class EachSplit>
  __device__ __forceinline__ void sum_link(uchar2 link, EachSplit each_split) const {
    float sum = 0.f;
    each_split([&](int g) { sum = fmaf(-couplings(g)[link.x], couplings(g)[link.y], sum); });
    matrix()[link.x][link.y] = matrix()[link.y][link.x] = sum;
  }

  Memory& memory_;
  typename Pattern::Shared& shared_;
  const Pattern& pattern_;
  int link_count_ = 0;
  uchar2 cached_link_ = {};
  uint32_t cached_splits_ = 0;
  bool has_cached_link_ = false;
};

}  // namespace lplb::ipm
