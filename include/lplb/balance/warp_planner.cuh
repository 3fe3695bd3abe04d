// Planner for a narrow placement, on one warp: sets of nodes and of splits are words, and a level
// of the search is two ballots. It makes the same moves as Planner, and so the same plan.
#pragma once

#include <type_traits>

#include "lplb/balance/planner.h"
#include "lplb/common/reduce.cuh"

namespace lplb::balance {

struct WarpPlanState {
  alignas(8) uint32_t carried[kNarrow][2];  // the splits that have picks on a node
  int target[kNarrow];                      // a split's first holder one level up

  __device__ __forceinline__ void carry(int node, int split) {
    atomicOr(&carried[node][split >> 5], 1u << (split & 31));
  }
  __device__ __forceinline__ void drop(int node, int split) {
    atomicAnd(&carried[node][split >> 5], ~(1u << (split & 31)));
  }
};

template <int kWords>  // a lane stands for this many nodes, and this many splits
class WarpPlanner {
  using Set = std::conditional_t<kWords == 1, uint32_t, uint64_t>;

 public:
  __device__ __forceinline__ WarpPlanner(const Tables& tables, const PlanState& state,
                                         WarpPlanState& sets)
      : t_(tables), s_(state), sets_(sets), header_(*tables.header) {}

  __device__ __forceinline__ void run() {
    if (!find_first_limit()) return;
    while (start_round()) {
      int levels;
      while (!(levels = search())) {
        limit_ = mean(linked_ & ~reached_);
        if (!find_over()) return;
      }
      push(levels);
    }
  }

 private:
  __device__ __forceinline__ static int item(int w) { return lane_id() + 32 * w; }
  __device__ __forceinline__ static bool has(Set set, int w) {
    return uint32_t(set >> 32 * w) >> lane_id() & 1;
  }
  __device__ __forceinline__ static int first(Set set) {
    return (kWords == 1 ? __ffs(set) : __ffsll(set)) - 1;
  }

  template <class Visit>
  __device__ __forceinline__ static void each_word(Visit visit) {
#pragma unroll
    for (int w = 0; w < kWords; ++w) visit(w);
  }

  template <class Test>
  __device__ __forceinline__ static Set where(Test test) {
    Set set = 0;
    each_word([&](int w) { set |= Set(__ballot_sync(kFullWarp, test(w))) << 32 * w; });
    return set;
  }

  __device__ __forceinline__ uint32_t mean(Set nodes) const {
    uint32_t sum = 0;
    each_word([&](int w) { sum += has(nodes, w) ? load_[w] : 0; });
    return ceil_div(__reduce_add_sync(kFullWarp, sum),
                    kWords == 1 ? __popc(nodes) : __popcll(nodes));
  }

  __device__ __forceinline__ bool find_first_limit() {
    uint32_t most_fixed = 0, high = 0, low = 0;  // the sum in two halves, neither of which can wrap
    each_word([&](int w) {
      const uint32_t fixed = item(w) < t_.shape.ranks ? s_.fixed[item(w)] : 0;
      holders_[w] = t_.holders[item(w)];
      load_[w] = item(w) < header_.linked ? s_.load[item(w)] += fixed : 0;
      most_fixed = max(most_fixed, fixed), high += load_[w] >> 16, low += load_[w] & 0xffff;
    });
#pragma unroll 1
    for (int node = item(kWords); node < t_.shape.ranks; node += 32)
      most_fixed = max(most_fixed, s_.fixed[node]);
    linked_ = where([&](int w) { return item(w) < header_.linked; });
    const uint64_t sum =
        (uint64_t(__reduce_add_sync(kFullWarp, high)) << 16) + __reduce_add_sync(kFullWarp, low);
    limit_ = max(ceil_div(uint32_t(sum), max(header_.linked, 1)),
                 __reduce_max_sync(kFullWarp, most_fixed));
    return sum <= kMaxCount;
  }

  __device__ __forceinline__ bool start_round() {
    each_word([&](int w) {
      load_[w] = item(w) < header_.linked ? s_.load[item(w)] : 0;
      carried_[w] = *reinterpret_cast<const Set*>(sets_.carried[item(w)]);
    });
    return find_over();
  }

  __device__ __forceinline__ bool find_over() {
    over_ = where([&](int w) { return load_[w] > limit_; });
    under_ = where([&](int w) { return load_[w] < limit_; }) & linked_;
    return over_;
  }

  __device__ __forceinline__ int search() {
    Set front = reached_ = under_, labelled = 0;
    each_word([&](int w) { depth_[w] = 0, next_holders_[w] = 0; });
    for (int level = 1;; ++level) {
      const Set splits = where([&](int w) { return (holders_[w] & front) != 0; }) & ~labelled;
      const Set nodes = where([&](int w) { return (carried_[w] & splits) != 0; }) & ~reached_;
      each_word([&](int w) {
        if (has(splits, w)) next_holders_[w] = holders_[w] & front;
        if (has(nodes, w)) depth_[w] = level, exits_[w] = carried_[w] & splits;
      });
      labelled |= splits, reached_ |= nodes, front = nodes;
      if (!(over_ & ~reached_)) return level;
      if (!nodes) return 0;
    }
  }

  __device__ __forceinline__ void push(int levels) {
    each_word([&](int w) {
      sets_.target[item(w)] = first(next_holders_[w]);
      if (item(w) < header_.splits) s_.pool[item(w)] = 0;
      if (has(under_, w)) s_.room[item(w)] = limit_ - load_[w];
    });
    __syncwarp();
    for (int level = levels; level > 1; --level)
      shed(level, [&](int split, uint32_t picks) { give(split, sets_.target[split], picks); });
    shed(1, [&](int split, uint32_t picks) { atomicAdd(&s_.pool[split], picks); });
    each_word([&](int w) { fill(item(w), next_holders_[w] & under_); });
    __syncwarp();
  }

  template <class Pass>
  __device__ __forceinline__ void shed(int level, Pass pass) {
    each_word([&](int w) {
      if (depth_[w] != level) return;
      const int node = item(w);
      int excess = s_.load[node] - limit_;
      for (Set left = exits_[w]; left && excess > 0; left &= left - 1) {
        const int split = first(left), held = flow(split, node), moved = min(excess, held);
        flow(split, node) = held - moved, excess -= moved;
        if (moved == held) sets_.drop(node, split);
        pass(split, moved);
      }
      s_.load[node] = limit_ + excess;
    });
    __syncwarp();
  }

  __device__ __forceinline__ void fill(int split, Set holders) {
    uint32_t left = holders ? s_.pool[split] : 0;
    for (Set rest = holders; left; rest &= rest - 1) {
      const int node = first(rest ? rest : holders);
      const uint32_t picks = rest ? min(left, s_.room[node]) : left;
      give(split, node, picks), left -= picks;
    }
  }

  __device__ __forceinline__ void give(int split, int node, uint32_t picks) {
    atomicAdd(&flow(split, node), picks);
    atomicAdd(&s_.load[node], picks);
    sets_.carry(node, split);
  }

  __device__ __forceinline__ uint32_t& flow(int split, int node) {
    return s_.flow[split * kNarrowStride + node];
  }

  const Tables& t_;
  const PlanState& s_;
  WarpPlanState& sets_;
  const Header header_;
  uint32_t limit_;
  Set linked_, over_, under_, reached_;
  // Of this lane's nodes. The exits are the splits by which a node's picks get one level up.
  uint32_t load_[kWords];
  int depth_[kWords];
  Set carried_[kWords], exits_[kWords];
  // Of this lane's splits.
  Set holders_[kWords], next_holders_[kWords];
};

}  // namespace lplb::balance
