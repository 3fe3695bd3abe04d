// FlowPlanner's Graph on one warp, for a "narrow" placement: at most 64 splits and 64 linked ranks.
//
// Sets of vertices and of splits are words, so a level of the search is two ballots. A lane stands
// for kRankWords vertices and kSplitWords splits, and keeps their sets and steps in registers.
#pragma once

#include <type_traits>

#include "lplb/balance/flow_planner.h"
#include "lplb/common/block_team.cuh"

namespace lplb::balance {

constexpr int kNarrow = 64;

// The edges of a narrow placement, as WarpGraph reads them.
struct Incidence {
  struct alignas(8) Set {
    uint32_t words[kNarrow / 32];
  };
  struct alignas(8) Target {
    Edge edge;
    int has_choice;
  };
  struct Sets {
    Set vertices_of[kNarrow], splits_of[kNarrow];
  };
  struct Tables {
    Edge edges[kNarrow][kNarrow + 1];  // by split and vertex; odd, to spread the banks
    Target targets[kNarrow];           // of each split, in this round
  };

  __device__ __forceinline__ static bool fits(Copies::Sizes sizes) {
    return sizes.linked <= kNarrow && sizes.splits <= kNarrow;
  }

  // A barrier must come between this and fill().
  template <class Team>
  __device__ __forceinline__ void clear(const Team& team) const {
    team.each_from_the_end(kNarrow, [&](int i) { sets->vertices_of[i] = sets->splits_of[i] = {}; });
  }

  template <class Team>
  __device__ __forceinline__ void fill(const Team& team, const Copies& copies) const {
    team.each_from_the_end(copies.sizes->edges, [&](int at) {
      const Edge edge = copies.edges[at];
      const unsigned split = edge.split(), vertex = copies.vertex_of[edge.rank()];
      tables->edges[split][vertex] = edge;
      atomicOr(&sets->vertices_of[split].words[vertex / 32], 1u << vertex % 32);
      atomicOr(&sets->splits_of[vertex].words[split / 32], 1u << split % 32);
    });
  }

  Sets* sets;
  Tables* tables;
};

// Sets of up to 32 * kWords items, of which each lane stands for kWords.
template <int kWords>
struct WarpSets {
  using Set = std::conditional_t<kWords == 1, uint32_t, uint64_t>;

  __device__ __forceinline__ static int first(Set set) {
    return (kWords == 1 ? __ffs(set) : __ffsll(set)) - 1;
  }
  // Some item, also of an empty set.
  __device__ __forceinline__ static int any_first(Set set) { return first(set) & 32 * kWords - 1; }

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
};

template <int kRankWords, int kSplitWords>
class WarpGraph {
  using Ranks = WarpSets<kRankWords>;
  using Splits = WarpSets<kSplitWords>;
  using RankSet = typename Ranks::Set;
  using SplitSet = typename Splits::Set;

 public:
  __device__ __forceinline__ WarpGraph(const Copies& copies, const Plan& plan,
                                       const Incidence& incidence)
      : quotas_(plan.quotas), tables_(*incidence.tables) {
    const int linked = copies.sizes->linked;
    Splits::each_word([&](int w) {
      holders_[w] = *reinterpret_cast<const RankSet*>(&incidence.sets->vertices_of[item(w)]);
    });
    Ranks::each_word([&](int w) {
      rank_[w] = item(w) < linked ? copies.rank_of_vertex[item(w)] : -1;
      SplitSet rest = held_[w] =
          *reinterpret_cast<const SplitSet*>(&incidence.sets->splits_of[item(w)]);
#pragma unroll
      for (int k = 0; k < kEdgesAtHand; ++k, rest &= rest - 1)
        at_hand_[w][k] = rest ? edge_of(Splits::first(rest), w) : k ? at_hand_[w][0] : Edge{};
      not_at_hand_[w] = rest;
    });
  }

  template <class Visit>
  __device__ __forceinline__ void each_rank(Visit visit) const {
    Ranks::each_word([&](int w) {
      if (rank_[w] >= 0) visit(rank_[w]);
    });
  }

  template <class IsRoot, class IsSought>
  __device__ __forceinline__ Found search(IsRoot is_root, IsSought is_sought,
                                          bool along_empty_edges) {
    SplitSet usable[kRankWords];
    Splits::each_word([&](int w) { next_holders_[w] = 0; });
    Ranks::each_word([&](int w) {
      is_root_[w] = rank_[w] >= 0 && is_root(rank_[w]);
      const SplitSet edges = carried(w) | (along_empty_edges ? held_[w] : 0);
      usable[w] = is_root_[w] ? 0 : edges;
      exits_[w] = 0;
    });
    const RankSet sought =
        Ranks::where([&](int w) { return rank_[w] >= 0 && is_sought(rank_[w]); });
    RankSet before, reached = roots_ = Ranks::where([&](int w) { return is_root_[w]; });
    int level = 0;
#pragma unroll 1
    do {
      ++level, before = reached;
      const SplitSet splits = Splits::where([&](int w) {
        if (!next_holders_[w]) next_holders_[w] = holders_[w] & reached;
        return (holders_[w] & reached) != 0;
      });
      reached = Ranks::where([&](int w) {
        if (!exits_[w]) exits_[w] = usable[w] & splits, level_[w] = level;
        return is_root_[w] | ((usable[w] & splits) != 0);
      });
    } while (((sought & ~reached) != 0) & (reached != before));
    return {level, !(sought & ~reached)};
  }

  template <class Visit>
  __device__ __forceinline__ void each_unreached(Visit visit) const {
    Ranks::each_word([&](int w) {
      if (rank_[w] >= 0 && !is_root_[w] && !exits_[w]) visit(rank_[w]);
    });
  }

  // Lanes without a split or a step read some edge all the same, which saves the branches.
  __device__ __forceinline__ void find_steps() {
    Splits::each_word([&](int w) {
      const RankSet holders = next_holders_[w], roots = holders & roots_;
      tables_.targets[item(w)] = {tables_.edges[item(w)][Ranks::any_first(holders)],
                                  popcount(roots) > kFewRoots};
    });
    __syncwarp();
    Ranks::each_word([&](int w) {
      const int split = Splits::any_first(exits_[w]);
      const Incidence::Target target = tables_.targets[split];
      steps_[w] = {edge_of(split, w), target.edge, bool(target.has_choice)};
      if (!exits_[w]) level_[w] = 0;
    });
  }

  template <class Visit>
  __device__ __forceinline__ void each_step(Visit visit) {
    Ranks::each_word([&](int w) {
      if (level_[w]) visit(steps_[w]);
    });
  }
  template <class Visit>
  __device__ __forceinline__ void each_step_at(int level, Visit visit) {
    Ranks::each_word([&](int w) {
      if (level_[w] == level) visit(steps_[w]);
    });
  }

  const WarpTeam team{};

 private:
  static constexpr int kEdgesAtHand = 4 / kRankWords;  // of each vertex, in registers

  __device__ __forceinline__ static int item(int w) { return lane_id() + 32 * w; }

  __device__ __forceinline__ Edge edge_of(int split, int w) const {
    return tables_.edges[split][item(w)];
  }

  // The splits that have tiles on a vertex.
  __device__ __forceinline__ SplitSet carried(int w) const {
    SplitSet splits = 0;
    const auto look_at = [&](Edge edge) {
      splits |= SplitSet(quotas_[edge.slot()] != 0) << edge.split();
    };
#pragma unroll
    for (const Edge edge : at_hand_[w]) look_at(edge);
#pragma unroll 1
    for (SplitSet rest = not_at_hand_[w]; rest; rest &= rest - 1)
      look_at(edge_of(Splits::first(rest), w));
    return splits & held_[w];
  }

  const uint32_t* const quotas_;
  Incidence::Tables& tables_;
  RankSet roots_;
  // Of this lane's vertices. The exits are the splits by which a vertex's tiles get one level up.
  int rank_[kRankWords], level_[kRankWords];
  bool is_root_[kRankWords];
  SplitSet held_[kRankWords], not_at_hand_[kRankWords], exits_[kRankWords];
  Edge at_hand_[kRankWords][kEdgesAtHand];
  Step steps_[kRankWords];
  // Of this lane's splits.
  RankSet holders_[kSplitWords], next_holders_[kSplitWords];
};

}  // namespace lplb::balance
