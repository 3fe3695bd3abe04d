// FlowPlanner's Graph on one warp, for at most 64 splits and 64 vertices. A vertex is a rank that
// holds a split (copies.h), and flow_planner.h describes the interface.
//
// The search is a bottom-up breadth-first search on bit sets. A set of vertices or of splits is one
// integer, and lane i owns the vertices and the splits i and i + 32. A level is then two ballots:
//
//     reached splits   = ballot(a holder of my split is among the reached vertices)
//     reached vertices = ballot(my vertex is a root, or has tiles of a reached split)
//
// Invariant: a lane keeps the set by which its vertex or split was first reached, and a push takes
// the lowest bit of each. So the pushes are those that ListGraph chooses.
//
// The search keeps its state in registers. The caller owns Incidence, which is in shared memory.
#pragma once

#include <type_traits>

#include "lplb/balance/flow_planner.h"
#include "lplb/common/block_team.cuh"

namespace lplb::balance {

// The graph's incidence matrix, as bit sets and as a table of edges.
struct Incidence {
  static constexpr int kMaxSize = 64;  // splits, and vertices: a set must fit into a uint64_t

  struct alignas(8) Set {
    uint32_t words[kMaxSize / kWordBits];
  };
  // The fields of a Push that all pushes by one split have in common.
  struct alignas(8) Target {
    Edge edge;
    int spreads;
  };
  struct Sets {
    Set vertices_of[kMaxSize];  // [split]
    Set splits_of[kMaxSize];    // [vertex]
  };
  struct Tables {
    // [split][vertex], set only where there is an edge. The padding avoids bank conflicts.
    Edge edges[kMaxSize][kMaxSize + 1];
    Target targets[kMaxSize];  // [split], in this round
  };

  __device__ __forceinline__ static bool fits(Copies::Sizes sizes) {
    return sizes.linked <= kMaxSize && sizes.splits <= kMaxSize;
  }

  // A barrier must come between this and fill().
  template <class Team>
  __device__ __forceinline__ void clear(const Team& team) const {
    team.each_from_the_end(kMaxSize,
                           [&](int i) { sets->vertices_of[i] = sets->splits_of[i] = {}; });
  }

  // A barrier must come between this and the construction of a WarpGraph.
  template <class Team>
  __device__ __forceinline__ void fill(const Team& team, const Copies& copies) const {
    team.each_from_the_end(copies.sizes->edges, [&](int at) {
      const Edge edge = copies.edges[at];
      const unsigned split = edge.split(), vertex = copies.vertex_of[edge.rank()];
      tables->edges[split][vertex] = edge;
      atomicOr(&sets->vertices_of[split].words[vertex / kWordBits], 1u << vertex % kWordBits);
      atomicOr(&sets->splits_of[vertex].words[split / kWordBits], 1u << split % kWordBits);
    });
  }

  Sets* sets;
  Tables* tables;
};

// Bit sets of up to 32 * kWords items. In each 32-bit word w, a lane owns the item lane + 32 * w.
template <int kWords>
struct WarpSets {
  using Set = std::conditional_t<kWords == 1, uint32_t, uint64_t>;

  __device__ __forceinline__ static int first(Set set) {
    return (kWords == 1 ? __ffs(set) : __ffsll(set)) - 1;
  }
  // For an empty set this gives the last item, so the result is always a valid index.
  __device__ __forceinline__ static int first_or_last(Set set) {
    return first(set) & (kWarpSize * kWords - 1);
  }

  template <class Visit>
  __device__ __forceinline__ static void each_word(Visit visit) {
#pragma unroll
    for (int w = 0; w < kWords; ++w) visit(w);
  }

  // The set of the items whose owners' `test(w)` is true.
  template <class Test>
  __device__ __forceinline__ static Set ballot(Test test) {
    Set set = 0;
    each_word([&](int w) { set |= Set(__ballot_sync(kFullWarp, test(w))) << kWarpSize * w; });
    return set;
  }
};

template <int kVertexWords, int kSplitWords>
class WarpGraph {
  using Vertices = WarpSets<kVertexWords>;
  using Splits = WarpSets<kSplitWords>;
  using VertexSet = typename Vertices::Set;
  using SplitSet = typename Splits::Set;

 public:
  __device__ __forceinline__ WarpGraph(const Copies& copies, const Plan& plan,
                                       const Incidence& incidence)
      : quotas_(plan.quotas), tables_(*incidence.tables) {
    const int linked = copies.sizes->linked;
    Splits::each_word([&](int w) {
      holders_[w] = *reinterpret_cast<const VertexSet*>(&incidence.sets->vertices_of[item(w)]);
    });
    Vertices::each_word([&](int w) {
      rank_[w] = item(w) < linked ? copies.rank_of_vertex[item(w)] : -1;
      held_[w] = *reinterpret_cast<const SplitSet*>(&incidence.sets->splits_of[item(w)]);
      // Cache the first edges. A vertex with fewer repeats its first, so that no read needs a test.
      SplitSet rest = held_[w];
#pragma unroll
      for (int k = 0; k < kCachedEdges; ++k, rest &= rest - 1)
        cached_[w][k] = rest ? edge_of(Splits::first(rest), w) : k ? cached_[w][0] : Edge{};
      uncached_[w] = rest;
    });
  }

  template <class Visit>
  __device__ __forceinline__ void each_rank(Visit visit) const {
    Vertices::each_word([&](int w) {
      if (rank_[w] >= 0) visit(rank_[w]);
    });
  }

  template <class IsRoot, class IsSought>
  __device__ __forceinline__ SearchResult search(IsRoot is_root, IsSought is_sought,
                                                 bool along_empty_edges) {
    // Find the roots, and the splits by which each other vertex can be reached.
    SplitSet usable[kVertexWords];
    Splits::each_word([&](int w) { holders_above_[w] = 0; });
    Vertices::each_word([&](int w) {
      is_root_[w] = rank_[w] >= 0 && is_root(rank_[w]);
      const SplitSet edges = splits_with_tiles(w) | (along_empty_edges ? held_[w] : 0);
      usable[w] = is_root_[w] ? 0 : edges;
      reached_by_[w] = 0;
    });
    const VertexSet sought =
        Vertices::ballot([&](int w) { return rank_[w] >= 0 && is_sought(rank_[w]); });
    roots_ = Vertices::ballot([&](int w) { return is_root_[w]; });

    // Add levels until all sought vertices are reached, or until a level adds nothing.
    VertexSet reached_before, reached = roots_;
    int level = 0;
#pragma unroll 1
    do {
      ++level;
      reached_before = reached;
      const SplitSet splits = Splits::ballot([&](int w) {
        if (!holders_above_[w]) holders_above_[w] = holders_[w] & reached;
        return (holders_[w] & reached) != 0;
      });
      reached = Vertices::ballot([&](int w) {
        if (!reached_by_[w]) {
          reached_by_[w] = usable[w] & splits;
          level_[w] = level;
        }
        return is_root_[w] | ((usable[w] & splits) != 0);
      });
    } while (((sought & ~reached) != 0) & (reached != reached_before));
    return {.levels = level, .reached_all = !(sought & ~reached)};
  }

  template <class Visit>
  __device__ __forceinline__ void each_unreached(Visit visit) const {
    Vertices::each_word([&](int w) {
      if (rank_[w] >= 0 && !is_root_[w] && !reached_by_[w]) visit(rank_[w]);
    });
  }

  // To save branches, a lane whose split or vertex was not reached reads some edge all the same.
  // Nothing uses that edge.
  __device__ __forceinline__ void find_pushes() {
    Splits::each_word([&](int w) {
      const VertexSet holders = holders_above_[w], roots = holders & roots_;
      tables_.targets[item(w)] = {.edge = tables_.edges[item(w)][Vertices::first_or_last(holders)],
                                  .spreads = popcount(roots) > kMaxRootsWithoutSpread};
    });
    __syncwarp();  // The splits' lanes have written the targets that the vertices' lanes read.
    Vertices::each_word([&](int w) {
      const int split = Splits::first_or_last(reached_by_[w]);
      const Incidence::Target target = tables_.targets[split];
      pushes_[w] = {.from = edge_of(split, w), .to = target.edge, .spreads = bool(target.spreads)};
      if (!reached_by_[w]) level_[w] = 0;
    });
  }

  template <class Visit>
  __device__ __forceinline__ void each_push(Visit visit) {
    Vertices::each_word([&](int w) {
      if (level_[w]) visit(pushes_[w]);
    });
  }
  template <class Visit>
  __device__ __forceinline__ void each_push_at(int level, Visit visit) {
    Vertices::each_word([&](int w) {
      if (level_[w] == level) visit(pushes_[w]);
    });
  }

  const WarpTeam team{};

 private:
  // Every search reads the quota of each edge, so a lane keeps this many edges in registers.
  static constexpr int kCachedEdgesPerLane = 4;
  static constexpr int kCachedEdges = kCachedEdgesPerLane / kVertexWords;  // of each vertex

  // The vertex or split that this lane owns in word w.
  __device__ __forceinline__ static int item(int w) { return lane_id() + kWarpSize * w; }

  __device__ __forceinline__ Edge edge_of(int split, int w) const {
    return tables_.edges[split][item(w)];
  }

  __device__ __forceinline__ SplitSet splits_with_tiles(int w) const {
    SplitSet splits = 0;
    const auto add_if_used = [&](Edge edge) {
      splits |= SplitSet(quotas_[edge.slot()] != 0) << edge.split();
    };
#pragma unroll
    for (const Edge edge : cached_[w]) add_if_used(edge);
#pragma unroll 1
    for (SplitSet rest = uncached_[w]; rest; rest &= rest - 1)
      add_if_used(edge_of(Splits::first(rest), w));
    return splits & held_[w];  // A lane with no vertex has cached only placeholders.
  }

  const uint32_t* const quotas_;
  Incidence::Tables& tables_;
  VertexSet roots_;

  // Of this lane's vertices.
  int rank_[kVertexWords];   // -1 if there is no such vertex
  int level_[kVertexWords];  // after find_pushes(), 0 if it has no push
  bool is_root_[kVertexWords];
  SplitSet held_[kVertexWords];
  SplitSet uncached_[kVertexWords];    // those of `held_` whose edges are not in `cached_`
  SplitSet reached_by_[kVertexWords];  // the splits by which its tiles can get one level up
  Edge cached_[kVertexWords][kCachedEdges];
  Push pushes_[kVertexWords];

  // Of this lane's splits.
  VertexSet holders_[kSplitWords];
  VertexSet holders_above_[kSplitWords];  // those on the level that first reached it
};

}  // namespace lplb::balance
