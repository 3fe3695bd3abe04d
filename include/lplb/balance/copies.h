// Where each expert's copies are: an index of the placement, for any Team.
//
// To build it, each slot marks its rank in its expert's set of holders. Counting the bits below one
// then numbers things in a fixed order, with no sort.
//
// Its arrays are one block of memory with no pointers, so the host builds it ahead and a call only
// copies it. Invariant: a call uses that stored index only if its `expert_in` equals phy2log, and
// else builds its own. So the index cannot be stale.
//
// A "split" is an expert that several ranks hold, and an "edge" joins it to one of them. A rank
// that has an edge is "linked", and its number among those is its "vertex". Of two copies on one
// rank only the first is used: a second would move no load and halve a matrix product.
#pragma once

#include "lplb/balance/inputs.h"
#include "lplb/common/arena.h"
#include "lplb/common/require.h"

namespace lplb::balance {

// The slot has the highest bits, so the lower of two edges is the first copy.
struct Edge {
  static_assert(kMaxSlots == 1 << 12 && kMaxRanks == 1 << 9 && kMaxExperts == 1 << 11);

  LPLB_HOST_DEVICE static Edge of(uint32_t slot, uint32_t rank, uint32_t split) {
    return {slot << 20 | rank << 11 | split};
  }
  LPLB_HOST_DEVICE int slot() const { return bits >> 20; }
  LPLB_HOST_DEVICE int rank() const { return (bits >> 11) % kMaxRanks; }
  LPLB_HOST_DEVICE int split() const { return bits % kMaxExperts; }

  uint32_t bits;
};

struct Expert {
  LPLB_HOST_DEVICE static Expert of(int slot, int split) {
    return {uint32_t(slot) << 16 | uint16_t(split)};
  }
  LPLB_HOST_DEVICE int slot() const { return int32_t(bits) >> 16; }  // its first
  LPLB_HOST_DEVICE int split() const { return int16_t(bits); }       // or -1

  uint32_t bits;
};

struct alignas(8) Split {
  LPLB_HOST_DEVICE int holders() const { return end - begin; }

  uint16_t begin, end;  // its edges, in the order of their ranks
  uint32_t expert;
};

constexpr int kMaxForestEdges = 256;

// What Orientation has found out about an edge.
struct alignas(4) Role {
  int16_t cycle;  // that passes through its split, named by one edge; or -1
  bool is_child;
  bool is_on_root;  // its rank has no child edge
};

struct Copies {
  // kNearForest: no connected part has more than one cycle, and each edge has a Role.
  enum class Form : int { kUnknown, kNearForest, kGeneral };

  struct alignas(16) Sizes {
    int splits, edges, linked;
    Form form;
  };

  static constexpr int kSplitWords = kMaxExperts / 32, kSetWords = kSplitWords + kMaxRanks / 32;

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

  LPLB_HOST_DEVICE char* memory() const { return reinterpret_cast<char*>(sizes); }
  LPLB_HOST_DEVICE int bytes() const {
    static_assert(kSetWords * sizeof(uint32_t) % Arena::kAlignment == 0);
    return reinterpret_cast<char*>(split_experts + kSetWords) - memory();
  }

  // `expert_in` of an index with this shape that is stored elsewhere.
  LPLB_HOST_DEVICE static const int16_t* placement_of(const void* stored) {
    return reinterpret_cast<const int16_t*>(static_cast<const Sizes*>(stored) + 1);
  }

  LPLB_HOST_DEVICE bool is_split(int expert) const { return contains(split_experts, expert); }
  LPLB_HOST_DEVICE bool is_linked(int rank) const { return contains(linked_ranks, rank); }

  // The `shared_experts` ids after the routed ones give the numbers after the slots. Others give
  // -1.
  template <class Id>
  LPLB_HOST_DEVICE Expert look_up(Id id, int shared_experts) const {
    if (is_routed(id, shape.experts)) return experts[id];
    const bool is_shared = is_routed(id, shape.experts + shared_experts);
    return Expert::of(is_shared ? shape.slots + id - shape.experts : -1, -1);
  }

  // The first of a split's edges whose rank is at least `rank`, or their end.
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
  int16_t* expert_in;  // each slot, or -1
  Expert* experts;
  Split* splits;  // in the order of their experts
  Edge* edges;
  uint16_t *vertex_of, *rank_of_vertex;
  Role* roles;
  uint32_t *split_experts, *linked_ranks;  // sets, with a bit for each

 private:
  LPLB_HOST_DEVICE static bool contains(const uint32_t* set, unsigned index) {
    return set[index / 32] >> index % 32 & 1;
  }
};

// The functions that take a Team stand in the order of their use, and need barriers between them.
// After the last, its memory is free again.
class CopiesBuilder {
 public:
  LPLB_HOST_DEVICE CopiesBuilder(Arena& arena, const Copies& copies)
      : c_(copies),
        words_(ceil_div(c_.shape.ranks, 32)),
        holders_(arena.take<uint32_t>(c_.shape.experts * words_)),
        first_edge_(arena.take<uint16_t>(c_.shape.experts)) {}

  template <class Team>
  LPLB_HOST_DEVICE void clear(const Team& team) const {
    team.each(c_.shape.experts * words_, [&](int i) { holders_[i] = 0; });
    team.each(Copies::kSetWords, [&](int i) { c_.split_experts[i] = 0; });
    team.each(c_.shape.experts, [&](int expert) { c_.experts[expert] = Expert::of(-1, -1); });
    team.each(c_.shape.max_edges(), [&](int at) { c_.edges[at] = {~0u}; });
    team.each(1, [&](int) { *c_.sizes = {}; });
  }

  // Without `phy2log`, the placement is the one in copies.expert_in. This completes the two sets.
  template <class Team>
  LPLB_HOST_DEVICE void find_holders(const Team& team, const int64_t* phy2log) const {
    team.each(c_.shape.slots,
              [&](int slot) { mark(team, slot, phy2log ? phy2log[slot] : c_.expert_in[slot]); });
    team.sync();
    team.each(c_.shape.experts, [&](int expert) { reserve_edges(team, expert); });
  }

  template <class Team>
  LPLB_HOST_DEVICE void add_edges(const Team& team) const {
    const int rank_jobs = round_up(c_.shape.ranks, 32);  // so that a warp has one kind of job
    team.each(rank_jobs + c_.shape.slots, [&](int job) {
      if (job >= rank_jobs)
        add_edge(team, job - rank_jobs);
      else if (job < c_.shape.ranks)
        number_rank(job);
    });
  }

 private:
  template <class Team>
  LPLB_HOST_DEVICE void mark(const Team& team, int slot, int64_t expert) const {
    const bool is_held = is_routed(expert, c_.shape.experts);
    require(is_held || expert == -1, "Balancer: phy2log holds a number that is no expert");
    c_.expert_in[slot] = is_held ? expert : -1;
    if (!is_held) return;
    team.lower(c_.experts[expert].bits, Expert::of(slot, -1).bits);
    insert(team, holders_of(expert), c_.shape.rank_of(slot));
  }

  // The runs of edges may lie in any order, since no result depends on that.
  template <class Team>
  LPLB_HOST_DEVICE void reserve_edges(const Team& team, int expert) const {
    const uint32_t* const holders = holders_of(expert);
    const int count = count_words(holders, words_);
    require(count, "Balancer: phy2log leaves an expert without a slot");
    if (count < 2) return;
    first_edge_[expert] = team.add(c_.sizes->edges, count);
    team.add(c_.sizes->splits, 1);
    insert(team, c_.split_experts, expert);
    LPLB_ROLLED
    for (int word = 0; word < words_; ++word) team.set_bits(c_.linked_ranks[word], holders[word]);
  }

  template <class Team>
  LPLB_HOST_DEVICE void add_edge(const Team& team, int slot) const {
    const int expert = c_.expert_in[slot], rank = c_.shape.rank_of(slot);
    if (expert < 0 || !c_.is_split(expert)) return;
    const int split = count_below(c_.split_experts, expert);
    const int order = count_below(holders_of(expert), rank);
    const int begin = first_edge_[expert];
    const Edge edge = Edge::of(slot, rank, split);
    // Of two copies on the first holder, only one finds no edge there yet.
    if (team.lower(c_.edges[begin + order].bits, edge.bits) != ~0u || order) return;
    const int end = begin + count_words(holders_of(expert), words_);
    c_.splits[split] = {uint16_t(begin), uint16_t(end), uint32_t(expert)};
    c_.experts[expert] = Expert::of(c_.experts[expert].slot(), split);
  }

  LPLB_HOST_DEVICE void number_rank(int rank) const {
    const int vertex = count_below(c_.linked_ranks, rank);
    if (c_.is_linked(rank)) c_.vertex_of[rank] = vertex, c_.rank_of_vertex[vertex] = rank;
    if (rank == c_.shape.ranks - 1) c_.sizes->linked = vertex + c_.is_linked(rank);
  }

  LPLB_HOST_DEVICE uint32_t* holders_of(int expert) const { return holders_ + expert * words_; }

  template <class Team>
  LPLB_HOST_DEVICE static void insert(const Team& team, uint32_t* set, unsigned index) {
    team.set_bits(set[index / 32], 1u << index % 32);
  }
  LPLB_HOST_DEVICE static int count_words(const uint32_t* set, int words) {
    int count = 0;
    LPLB_ROLLED
    for (int word = 0; word < words; ++word) count += popcount(set[word]);
    return count;
  }
  LPLB_HOST_DEVICE static int count_below(const uint32_t* set, unsigned index) {
    return count_words(set, index / 32) + popcount(set[index / 32] & ~(~0u << index % 32));
  }

  const Copies c_;
  const int words_;  // in a set of ranks
  uint32_t* const holders_;
  uint16_t* const first_edge_;
};

}  // namespace lplb::balance
