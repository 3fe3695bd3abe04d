// Sets of ranks for elimination_order.cuh and sparse_ranks.cuh. The ranks are numbered below N.
#pragma once

#include <cstdint>

#include "lplb/common/reduce.cuh"

namespace lplb::ipm {

// A bit for each rank. Word w has the ranks of warp w, so one ballot gives a word.
template <int N>
struct RankSet {
  static constexpr int kWords = ceil_div(N, kWarpSize);
  uint32_t words[kWords];

  // The set whose word w is `word(w)`.
  template <class Word>
  __device__ __forceinline__ static RankSet from_words(Word word) {
    RankSet set;
#pragma unroll
    for (int w = 0; w < kWords; ++w) set.words[w] = word(w);
    return set;
  }

  __device__ __forceinline__ static RankSet of(unsigned rank) {
    return from_words([&](int w) { return uint32_t(rank / kWarpSize == w) << rank % kWarpSize; });
  }

  __device__ __forceinline__ RankSet operator~() const {
    return from_words([&](int w) { return ~words[w]; });
  }
  __device__ __forceinline__ RankSet operator&(RankSet other) const {
    return from_words([&](int w) { return words[w] & other.words[w]; });
  }
  __device__ __forceinline__ RankSet operator|(RankSet other) const {
    return from_words([&](int w) { return words[w] | other.words[w]; });
  }

  __device__ __forceinline__ int size() const {
    int size = 0;
#pragma unroll
    for (int w = 0; w < kWords; ++w) size += __popc(words[w]);
    return size;
  }

  __device__ __forceinline__ bool is_empty() const {
    uint32_t any = 0;
#pragma unroll
    for (int w = 0; w < kWords; ++w) any |= words[w];
    return !any;
  }

  // Removes the highest rank and returns it, or returns N if there is none. It has no branch.
  __device__ __forceinline__ int pop() {
    int highest = -1;
#pragma unroll
    for (int w = 0; w < kWords; ++w)  // an empty word gives -1
      highest = max(highest, kWarpSize * w | (bit_width(words[w]) - 1));
    *this = *this & ~of(highest);
    return min<unsigned>(highest, N);
  }

  // Visits the ranks from the highest down.
  template <class Visit>
  __device__ __forceinline__ void each(Visit visit) const {
#pragma unroll 1
    for (RankSet rest = *this; !rest.is_empty();) visit(rest.pop());
  }
};

// A set that is visited in every step. Its first kCached ranks are unpacked once, so that a visit's
// loads need not wait for each other. If it has fewer, the visitor is given N in their place.
template <int N, int kCached>
class CachedRanks {
 public:
  CachedRanks() = default;

  __device__ __forceinline__ explicit CachedRanks(RankSet<N> ranks) : rest_(ranks) {
#pragma unroll
    for (int k = 0; k < kCached; ++k) cached_[k] = rest_.pop();
  }

  template <class Visit>
  __device__ __forceinline__ void each(Visit visit) const {
#pragma unroll
    for (int k = 0; k < kCached; ++k) visit(cached_[k]);
    rest_.each(visit);
  }

 private:
  int cached_[kCached];
  RankSet<N> rest_;
};

}  // namespace lplb::ipm
