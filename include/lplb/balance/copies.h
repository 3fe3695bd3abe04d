// The index of a placement: where each expert's copies are. It is built on any Team.
//
// The index is a bipartite graph of experts and ranks, stored as adjacency lists:
//   split    an expert that several ranks hold; splits are numbered in the order of their experts
//   edge     joins a split to one of those ranks, its "holders", and stands for that rank's copy
//   linked   a rank that has an edge; its number among the linked ranks is its "vertex"
// Of two copies on one rank only the first is used. The second would move no load, and would halve
// a matrix product. For example, with three ranks:
//
//     phy2log   0 1 | 2 1 | 3 3     split 0 is expert 1, with edges to the slots 1 and 3
//     rank       0  |  1  |  2      ranks 0 and 1 are linked; expert 3 is not split
//
// Building it needs no sort. Each slot sets its rank's bit in its expert's set of holders. The
// position of an edge, a split or a vertex is then the number of set bits below its own.
//
// The arrays are one block of memory with no pointers in it. So the host builds the index ahead,
// and a call only copies it.
//
// Invariant: a call uses the stored index only if its `expert_in` equals phy2log, and otherwise
// builds its own. So the index cannot be stale.
#pragma once

#include "lplb/balance/inputs.h"
#include "lplb/common/arena.h"
#include "lplb/common/require.h"

namespace lplb::balance {

// The slot is in the highest bits, so a minimum of edges selects the first copy.
struct Edge {
  static constexpr int kSlotBits = 12, kRankBits = 9, kSplitBits = 11;
  static_assert(kMaxSlots == 1 << kSlotBits && kMaxRanks == 1 << kRankBits &&
                kMaxExperts == 1 << kSplitBits && kSlotBits + kRankBits + kSplitBits == 32);

  LPLB_HOST_DEVICE static Edge of(uint32_t slot, uint32_t rank, uint32_t split) {
    return {slot << (kRankBits + kSplitBits) | rank << kSplitBits | split};
  }
  LPLB_HOST_DEVICE int slot() const { return bits >> (kRankBits + kSplitBits); }
  LPLB_HOST_DEVICE int rank() const { return (bits >> kSplitBits) % kMaxRanks; }
  LPLB_HOST_DEVICE int split() const { return bits % kMaxExperts; }

  uint32_t bits;
};

// An expert's first slot and the number of its split, as two signed halves of one word. The split
// is -1 if only one rank holds the expert.
struct Expert {
  LPLB_HOST_DEVICE static Expert of(int slot, int split) {
    return {uint32_t(slot) << 16 | uint16_t(split)};
  }
  LPLB_HOST_DEVICE int slot() const { return int32_t(bits) >> 16; }
  LPLB_HOST_DEVICE int split() const { return int16_t(bits); }

  uint32_t bits;
};

struct alignas(8) Split {
  LPLB_HOST_DEVICE int holders() const { return end - begin; }

  uint16_t begin, end;  // its range of Copies::edges, which is sorted by rank
  uint32_t expert;
};

// Orientation and ForestPlanner have one thread for each edge, so larger graphs go to FlowPlanner.
constexpr int kMaxForestEdges = 256;

// An edge's place in a pseudoforest, as orientation.h describes it.
struct alignas(4) Role {
  int16_t cycle;    // the one that passes through its split, as the index of some edge; or -1
  bool is_child;    // it points from its rank to its split
  bool is_on_root;  // its rank has no child edge
};

struct Copies {
  enum class Form : int {
    kUnknown,       // Orientation has not run
    kPseudoforest,  // no component has more than one cycle, and `roles` is set
    kGeneral,       // any other graph, or one with more than kMaxForestEdges
  };

  struct alignas(16) Sizes {
    int splits, edges, linked;
    Form form;
  };

  // The words of `split_experts`, and of that and `linked_ranks` together.
  static constexpr int kSplitWords = kMaxExperts / kWordBits,
                       kSetWords = kSplitWords + kMaxRanks / kWordBits;

  LPLB_HOST_DEVICE Copies(Arena& arena, const Shape& shape)
      : shape(shape),
        sizes(arena.take<Sizes>(1)),
        expert_in(arena.take<int16_t>(shape.slots)),
        experts(arena.take<Expert>(shape.experts)),
        splits(arena.take<Split>(shape.max_splits())),
        edges(arena.take<Edge>(shape.max_edges())),
        vertex_of(arena.take<uint16_t>(shape.ranks)),
        rank_of_vertex(arena.take<uint16_t>(shape.ranks)),
        roles(arena.take<Role>(min(shape.max_edges(), +kMaxForestEdges))),
        split_experts(arena.take<uint32_t>(kSetWords)),
        linked_ranks(split_experts + kSplitWords) {}

  // The block of memory that holds all arrays.
  LPLB_HOST_DEVICE char* memory() const { return reinterpret_cast<char*>(sizes); }
  LPLB_HOST_DEVICE int bytes() const {
    static_assert(kSetWords * sizeof(uint32_t) % Arena::kAlignment == 0);
    return reinterpret_cast<char*>(split_experts + kSetWords) - memory();
  }

  // The `expert_in` of a stored index, which directly follows its sizes.
  LPLB_HOST_DEVICE static const int16_t* placement_of(const void* stored) {
    return reinterpret_cast<const int16_t*>(static_cast<const Sizes*>(stored) + 1);
  }

  LPLB_HOST_DEVICE bool is_split(int expert) const { return contains(split_experts, expert); }
  LPLB_HOST_DEVICE bool is_linked(int rank) const { return contains(linked_ranks, rank); }

  // Accepts any id. The `shared_experts` ids after the routed ones map to the numbers after the
  // last slot, and all other ids to the slot -1. Neither kind has a split.
  template <class Id>
  LPLB_HOST_DEVICE Expert look_up(Id id, int shared_experts) const {
    if (is_routed(id, shape.experts)) return experts[id];
    const bool is_shared = is_routed(id, shape.experts + shared_experts);
    return Expert::of(is_shared ? shape.slots + id - shape.experts : -1, -1);
  }

  // The index of the split's first edge whose rank is at least `rank`, or else `split.end`.
  LPLB_HOST_DEVICE int edge_from(Split split, int rank) const {
    return first_where(split.begin, split.end, [&](int at) { return edges[at].rank() >= rank; });
  }

  // Whether a rank is one of several that hold an expert.
  LPLB_HOST_DEVICE bool shares(int expert, int rank) const {
    if (experts[expert].split() < 0) return false;
    const Split split = splits[experts[expert].split()];
    const int at = edge_from(split, rank);
    return at < split.end && edges[at].rank() == rank;
  }

  Shape shape;
  Sizes* sizes;
  int16_t* expert_in;  // [slot]: -1 if it is empty
  Expert* experts;
  Split* splits;
  Edge* edges;          // grouped by split; an index into this is called `at`
  uint16_t* vertex_of;  // [rank]: only set if it is linked
  uint16_t* rank_of_vertex;
  Role* roles;                             // [edge]
  uint32_t *split_experts, *linked_ranks;  // bit sets

 private:
  LPLB_HOST_DEVICE static bool contains(const uint32_t* set, unsigned index) {
    return set[index / kWordBits] >> index % kWordBits & 1;
  }
};

// Builds a Copies. Call clear(), find_holders() and add_edges(), with a barrier after each. The
// builder's own arrays are scratch, and are free again after the last barrier.
class CopiesBuilder {
 public:
  LPLB_HOST_DEVICE CopiesBuilder(Arena& arena, const Copies& copies)
      : copies_(copies),
        rank_words_(ceil_div(copies_.shape.ranks, kWordBits)),
        holders_(arena.take<uint32_t>(copies_.shape.experts * rank_words_)),
        first_edge_(arena.take<uint16_t>(copies_.shape.experts)) {}

  template <class Team>
  LPLB_HOST_DEVICE void clear(const Team& team) const {
    team.each(copies_.shape.experts * rank_words_, [&](int i) { holders_[i] = 0; });
    team.each(Copies::kSetWords, [&](int i) { copies_.split_experts[i] = 0; });
    team.each(copies_.shape.experts,
              [&](int expert) { copies_.experts[expert] = Expert::of(-1, -1); });
    team.each(copies_.shape.max_edges(), [&](int at) { copies_.edges[at] = {kNoEdge}; });
    team.each(1, [&](int) { *copies_.sizes = {}; });
  }

  // Finds the split experts and the linked ranks. If `phy2log` is null, it indexes the placement
  // that is in copies.expert_in.
  template <class Team>
  LPLB_HOST_DEVICE void find_holders(const Team& team, const int64_t* phy2log) const {
    team.each(copies_.shape.slots, [&](int slot) {
      add_holder(team, slot, phy2log ? phy2log[slot] : copies_.expert_in[slot]);
    });
    team.sync();  // Each expert's set of holders is complete.
    team.each(copies_.shape.experts, [&](int expert) { reserve_edges(team, expert); });
  }

  // Writes the edges and the splits, and numbers the linked ranks.
  template <class Team>
  LPLB_HOST_DEVICE void add_edges(const Team& team) const {
    const int rank_jobs = round_up(copies_.shape.ranks, 32);  // so that a warp has one kind of job
    team.each(rank_jobs + copies_.shape.slots, [&](int job) {
      if (job >= rank_jobs)
        add_edge(team, job - rank_jobs);
      else if (job < copies_.shape.ranks)
        number_rank(job);
    });
  }

 private:
  static constexpr uint32_t kNoEdge = ~0u;

  template <class Team>
  LPLB_HOST_DEVICE void add_holder(const Team& team, int slot, int64_t expert) const {
    const bool is_held = is_routed(expert, copies_.shape.experts);
    require(is_held || expert == -1, "Balancer: phy2log holds a number that is no expert");
    copies_.expert_in[slot] = is_held ? expert : -1;
    if (!is_held) return;
    team.lower(copies_.experts[expert].bits, Expert::of(slot, -1).bits);
    insert(team, holders_of(expert), copies_.shape.rank_of(slot));
  }

  // An atomic counter hands out the splits' ranges of edges. No result depends on their order.
  template <class Team>
  LPLB_HOST_DEVICE void reserve_edges(const Team& team, int expert) const {
    const uint32_t* const holders = holders_of(expert);
    const int count = count_bits(holders, rank_words_);
    require(count, "Balancer: phy2log leaves an expert without a slot");
    if (count < 2) return;
    first_edge_[expert] = team.add(copies_.sizes->edges, count);
    team.add(copies_.sizes->splits, 1);
    insert(team, copies_.split_experts, expert);
    LPLB_ROLLED
    for (int word = 0; word < rank_words_; ++word)
      team.set_bits(copies_.linked_ranks[word], holders[word]);
  }

  template <class Team>
  LPLB_HOST_DEVICE void add_edge(const Team& team, int slot) const {
    const int expert = copies_.expert_in[slot], rank = copies_.shape.rank_of(slot);
    if (expert < 0 || !copies_.is_split(expert)) return;
    const int split = count_below(copies_.split_experts, expert);
    const int order = count_below(holders_of(expert), rank);
    const int begin = first_edge_[expert];
    const Edge edge = Edge::of(slot, rank, split);
    // One slot also writes the split: on its first holder, the copy that finds no edge there yet.
    if (team.lower(copies_.edges[begin + order].bits, edge.bits) != kNoEdge || order) return;
    const int end = begin + count_bits(holders_of(expert), rank_words_);
    copies_.splits[split] = {
        .begin = uint16_t(begin), .end = uint16_t(end), .expert = uint32_t(expert)};
    copies_.experts[expert] = Expert::of(copies_.experts[expert].slot(), split);
  }

  LPLB_HOST_DEVICE void number_rank(int rank) const {
    const int vertex = count_below(copies_.linked_ranks, rank);
    if (copies_.is_linked(rank)) {
      copies_.vertex_of[rank] = vertex;
      copies_.rank_of_vertex[vertex] = rank;
    }
    if (rank == copies_.shape.ranks - 1) copies_.sizes->linked = vertex + copies_.is_linked(rank);
  }

  LPLB_HOST_DEVICE uint32_t* holders_of(int expert) const {
    return holders_ + expert * rank_words_;
  }

  template <class Team>
  LPLB_HOST_DEVICE static void insert(const Team& team, uint32_t* set, unsigned index) {
    team.set_bits(set[index / kWordBits], 1u << index % kWordBits);
  }
  LPLB_HOST_DEVICE static int count_bits(const uint32_t* set, int words) {
    int count = 0;
    LPLB_ROLLED
    for (int word = 0; word < words; ++word) count += popcount(set[word]);
    return count;
  }
  LPLB_HOST_DEVICE static int count_below(const uint32_t* set, unsigned index) {
    return count_bits(set, index / kWordBits) +
           popcount(set[index / kWordBits] & ~(~0u << index % kWordBits));
  }

  const Copies copies_;
  const int rank_words_;        // in a set of ranks
  uint32_t* const holders_;     // [expert]: a bit set of ranks
  uint16_t* const first_edge_;  // [expert]: only set if it is split
};

}  // namespace lplb::balance
