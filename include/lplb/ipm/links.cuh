// The ranks' matrix of SparseSystem, and the sums that fill it off the diagonal.
//
// Two ranks that share a split have a link. Its entry is minus the sum, over those splits, of the
// product of their two couplings. A thread owns a link, and keeps its first splits in registers.
// A barrier must come between the constructor and find_own(), and between couple() and sum().
// Invariant: a link's terms are added in the order of their splits, whichever thread owns it.
#pragma once

#include "lplb/common/reduce.cuh"

namespace lplb::ipm {

// For `size` ranks.
LPLB_HOST_DEVICE constexpr int link_bytes(int size, int splits) {
  return sizeof(float) * size * (size + 4 + splits + 1) + sizeof(uchar2) * size * size / 2;
}

// The first kOwners threads own the links. A lane reads its row by quads, or else by pairs.
template <class Pattern, int N, int kOwners, bool kByQuads>
class Links {
  static constexpr int kThreads = Pattern::kThreads;
  static constexpr int kStride = N + (kByQuads ? 4 : 2);  // neighbouring lanes read other banks
  static constexpr int kPairs = N * N / 2;

  struct alignas(16) Memory {
    float matrix[N][kStride];
    uchar2 links[kPairs];
  };  // a row of couplings for each split follows, and then one of zeros

 public:
  // Every thread of the block calls.
  __device__ __forceinline__ Links(void* memory, typename Pattern::Shared& shared,
                                   const Pattern& pattern)
      : m_(*static_cast<Memory*>(memory)), s_(shared), pattern_(pattern) {
    list_links();
#pragma unroll
    for (int i = 0; i < N * kStride / 4; i += kThreads)
      if (i + threadIdx.x < N * kStride / 4) static_cast<float4*>(memory)[i + threadIdx.x] = {};
    if (threadIdx.x < N) couplings(pattern.splits)[threadIdx.x] = 0.f;
  }

  __device__ __forceinline__ void find_own() {
    count_ = s_.link_count;
    if (first() >= count_) return;
    own_ = m_.links[first()];
    own_splits_ = pattern_.splits * 0x01010101u;
    int count = 0;
    each_common_split(own_, [&](int split) { own_splits_ = own_splits_ << 8 | split, ++count; });
    has_own_ = count <= 4;
  }

  __device__ __forceinline__ auto& matrix() const { return m_.matrix; }

  // For the first column that joins a split and a rank.
  __device__ __forceinline__ void couple(float coupling) const {
    couplings(pattern_.column.split)[pattern_.column.rank] = coupling;
  }

  __device__ __forceinline__ void sum() const {
    if (has_own_)
      sum_link(own_, [&](auto visit) {
#pragma unroll
        for (int shift = 24; shift >= 0; shift -= 8) visit(own_splits_ >> shift & 255);
      });
#pragma unroll 1
    for (int at = first() + (has_own_ ? kOwners : 0); at < count_; at += kOwners) {
      const uchar2 link = m_.links[at];
      sum_link(link, [&](auto visit) { each_common_split(link, visit); });
    }
  }

 private:
  // From the last owner downwards, away from the threads that sum rows.
  __device__ __forceinline__ int first() const {
    return threadIdx.x < kOwners ? kOwners - 1 - threadIdx.x : count_;
  }

  __device__ __forceinline__ float* couplings(int split) const {
    return reinterpret_cast<float*>(&m_ + 1) + split * N;
  }

  __device__ __forceinline__ uint32_t common_splits(uchar2 link, int word) const {
    return s_.splits_of_rank[word][link.x] & s_.splits_of_rank[word][link.y];
  }

  // Each rank tries the half of the others that follow it on a ring. The last warps start.
  __device__ __forceinline__ void list_links() const {
    constexpr int kRounds = ceil_div(kPairs, kThreads);
    const auto pair_of = [](unsigned job) {
      return make_uchar2(job % N, (job % N + job / N + 1) % N);
    };
    const auto job_in = [](int round) { return kThreads * (round + 1) - 1 - threadIdx.x; };
    uint32_t linked = 0;
#pragma unroll(min(+kRounds, 4))
    for (int round = 0; round < kRounds; ++round) {
      uint32_t common = 0;
#pragma unroll
      for (int w = 0; w < Pattern::kSplitWords; ++w)
        common |= common_splits(pair_of(job_in(round)), w);
      linked |= (common != 0 && job_in(round) < kPairs - N / 2) << round;
    }
    if (!linked) return;
    int at = atomicAdd(&s_.link_count, kRounds == 1 ? 1 : __popc(linked));
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      if (linked >> round & 1) m_.links[at++] = pair_of(job_in(round));
  }

  template <class Visit>
  __device__ __forceinline__ void each_common_split(uchar2 link, Visit visit) const {
    uint32_t common[Pattern::kSplitWords];
#pragma unroll
    for (int w = 0; w < Pattern::kSplitWords; ++w) common[w] = common_splits(link, w);
#pragma unroll
    for (int w = 0; w < Pattern::kSplitWords; ++w)
#pragma unroll 1
      for (; common[w]; common[w] &= common[w] - 1) visit(32 * w + __ffs(common[w]) - 1);
  }

  template <class EachSplit>
  __device__ __forceinline__ void sum_link(uchar2 link, EachSplit each_split) const {
    float sum = 0.f;
    each_split([&](int g) { sum = fmaf(-couplings(g)[link.x], couplings(g)[link.y], sum); });
    matrix()[link.x][link.y] = matrix()[link.y][link.x] = sum;
  }

  Memory& m_;
  typename Pattern::Shared& s_;
  const Pattern& pattern_;
  int count_ = 0;
  uchar2 own_ = {};
  uint32_t own_splits_ = 0;  // a byte each
  bool has_own_ = false;
};

}  // namespace lplb::ipm
