// The symbolic phase of sparse_ranks.cuh: which ranks are eliminated together, and with what fill.
//
// Two ranks are neighbours if their entry of the matrix is not 0. Eliminating a rank makes all its
// neighbours into neighbours of each other, and those new entries are the "fill". Ranks that are
// not neighbours can be eliminated at the same time.
//
// The order is a form of multiple minimum degree (Liu, 1985). In each round, a rank becomes a pivot
// if it wins against all its neighbours. The rank with the lower degree, its number of neighbours,
// wins. A tie goes to the rank whose number is lower with its bits reversed, which halves a chain
// of consecutive ranks in every round.
//
// Thread t owns rank t. A round has three phases, with a block's barrier after the first two:
//   1. The ranks publish their degrees.
//   2. Each rank decides whether it is a pivot. If so, it publishes its neighbours.
//   3. Each other rank replaces the pivots among its neighbours by their neighbours.
//
// Invariant: no two pivots of one round are neighbours, since only one of the two wins.
#pragma once

#include "lplb/ipm/rank_set.cuh"

namespace lplb::ipm {

// The object is in shared memory. It has room for N ranks.
template <int N, int kMostRounds, int kMostEntries>
class EliminationOrder {
  using Set = RankSet<N>;
  static_assert(N < 256, "an Entry holds the numbers up to N in a byte");

 public:
  // An entry of the factor L below its diagonal. A pivot with no neighbours has one all the same,
  // whose later rank is N, so that each pivot has a first entry.
  struct alignas(4) Entry {
    uint8_t pivot, later_rank, round;
    bool is_first;
  };

  // The entries of one round lie together. Their order within it can change from run to run.
  Entry entries[kMostEntries];
  int entry_count;

  // For each rank: the earlier pivots that it was a neighbour of, and its own neighbours as a
  // pivot. These are the non-zeros of its row and of its column of L.
  Set earlier[N], later[N];

  // Returns the number of rounds, or 0 if there would be too many rounds or entries. Every thread
  // of the block calls, and gets the same answer. It ends with a barrier.
  template <class Pattern>
  __device__ __forceinline__ int find(const typename Pattern::Shared& pattern, int ranks) {
    const int rank = threadIdx.x, warp = warp_id();
    find_neighbours<Pattern>(pattern, warp);
    if (threadIdx.x < kMostRounds) entries_in_round_[threadIdx.x] = 0;
    const Set win_ties = winners_of_ties();
    __syncthreads();

    const bool has_ranks = warp < Set::kWords;
    bool is_waiting = rank < ranks;
    Set neighbours = is_waiting ? later[rank] & ~Set::of(rank) : Set{}, pivots_met = {};
    int rounds = 0, own_round = 0;
    for (int waiting = ranks; waiting > 0; ++rounds) {
      // Phase 1.
      const int degree = neighbours.size(), capped_degree = min(degree, (1 << kDegreeBits) - 1);
      if (has_ranks)
#pragma unroll
        for (int bit = 0; bit < kDegreeBits; ++bit)
          publish(with_degree_bit_[bit], capped_degree >> bit & 1, warp);
      __syncthreads();

      // Phase 2.
      bool takes_too_long = false;
      if (has_ranks) {
        const Set beaten_by = neighbours & winners(capped_degree, win_ties);
        const bool is_pivot = is_waiting && beaten_by.is_empty();
        publish(pivots_, is_pivot, warp);
        if (is_pivot) {
          is_waiting = false;
          own_round = rounds;
          later[rank] = neighbours;
          // Its neighbours will all be neighbours of each other, so each needs a round of its own.
          takes_too_long = rounds + degree >= kMostRounds;
        }
      }
      if (__syncthreads_or(takes_too_long)) return 0;

      // Phase 3.
      const Set pivots = pivots_, met = neighbours & pivots;
      waiting -= pivots.size();
      if (!is_waiting) continue;
      met.each([&](int pivot) { neighbours = neighbours | later[pivot]; });
      neighbours = neighbours & ~(met | Set::of(rank));
      pivots_met = pivots_met | met;
    }

    if (rank < ranks) earlier[rank] = pivots_met;
    return list_entries(rank < ranks, neighbours, own_round) ? rounds : 0;
  }

 private:
  // Ranks with 7 or more neighbours count as tied. Few of them become pivots.
  static constexpr int kDegreeBits = 3;

  // Lets `set` have the ranks of this warp's lanes that pass true. The whole warp calls.
  __device__ __forceinline__ static void publish(Set& set, bool is_member, int word) {
    const uint32_t members = __ballot_sync(kFullWarp, is_member);
    if (lane_id() == 0) set.words[word] = members;
  }

  // Fills `later` with the ranks that share a split with each rank. A warp takes one rank at a
  // time, and its lanes test all others.
  template <class Pattern>
  __device__ __forceinline__ void find_neighbours(const typename Pattern::Shared& pattern,
                                                  int warp) {
    constexpr int kWarps = Pattern::kThreads / kWarpSize;
    bool shares[ceil_div(N, kWarps)][Set::kWords];  // all loads come before the first store
#pragma unroll
    for (int first = 0; first < N; first += kWarps)
#pragma unroll
      for (int w = 0; w < Set::kWords; ++w)
        shares[first / kWarps][w] =
            pattern.share_a_split(min(first + warp, N - 1), kWarpSize * w + lane_id());
#pragma unroll
    for (int first = 0; first < N; first += kWarps)
#pragma unroll
      for (int w = 0; w < Set::kWords; ++w)
        if (N % kWarps == 0 || first + warp < N)
          publish(later[first + warp], shares[first / kWarps][w], w);
  }

  // One step of comparing this thread's number with those of all ranks at once, from the least
  // significant bit up. `lower` are the ranks whose number is lower in the bits so far.
  __device__ __forceinline__ static Set compare_bit(Set lower, Set with_bit, bool has_bit) {
    return has_bit ? lower | ~with_bit : lower & ~with_bit;
  }

  // The ranks whose number has this bit. A rank's number is kWarpSize * word + lane.
  __device__ __forceinline__ static Set ranks_with_bit(int bit) {
    constexpr int kLaneBits = 5;
    constexpr uint32_t kLanesWithBit[kLaneBits] = {0xaaaaaaaa, 0xcccccccc, 0xf0f0f0f0, 0xff00ff00,
                                                   0xffff0000};
    if (bit < kLaneBits) return Set::from_words([&](int) { return kLanesWithBit[bit]; });
    return Set::from_words([&](int w) { return w >> (bit - kLaneBits) & 1 ? kFullWarp : 0; });
  }

  // The ranks that win a tie against this thread's. The highest bit counts least, so it is first.
  __device__ __forceinline__ static Set winners_of_ties() {
    Set lower = {};
#pragma unroll
    for (int bit = bit_width(N - 1u) - 1; bit >= 0; --bit)
      lower = compare_bit(lower, ranks_with_bit(bit), threadIdx.x >> bit & 1);
    return lower;
  }

  // The ranks that win against this thread's, which has this degree.
  __device__ __forceinline__ Set winners(int degree, Set win_ties) const {
    Set lower = win_ties;
#pragma unroll
    for (int bit = 0; bit < kDegreeBits; ++bit)
      lower = compare_bit(lower, with_degree_bit_[bit], degree >> bit & 1);
    return lower;
  }

  // Fills `entries` by a counting sort on the rounds. Returns whether they fit.
  __device__ __forceinline__ bool list_entries(bool has_rank, Set neighbours, int own_round) {
    int first = has_rank ? atomicAdd(&entries_in_round_[own_round], max(neighbours.size(), 1)) : 0;
    __syncthreads();
    int count = 0;
#pragma unroll
    for (int round = 0; round < kMostRounds; ++round) {
      if (round == own_round) first += count;
      count += entries_in_round_[round];
    }
    if (threadIdx.x == 0) entry_count = count;
    if (has_rank && count <= kMostEntries)
#pragma unroll 1
      for (int at = first; at == first || !neighbours.is_empty(); ++at)
        entries[at] = {.pivot = uint8_t(threadIdx.x),
                       .later_rank = uint8_t(neighbours.pop()),
                       .round = uint8_t(own_round),
                       .is_first = at == first};
    __syncthreads();
    return count <= kMostEntries;
  }

  // The compiler widens loads to 16 bytes. Were these not aligned to that, racecheck would see a
  // race on the bytes that such a load discards.
  alignas(16) Set with_degree_bit_[kDegreeBits];  // the ranks whose degree has this bit
  alignas(16) Set pivots_;                        // of this round
  alignas(16) int entries_in_round_[kMostRounds];
};

}  // namespace lplb::ipm
