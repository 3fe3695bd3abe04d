// Finds out whether no connected part of a placement has more than one cycle. If so, it gives each
// split one "parent" edge. The other edges are "children", and no rank has two of those.
//
// Put each vertex's edges in some circular order, and always leave a vertex by the edge after the
// one you came by. Such a "tour" passes a tree's edge twice, first away from the root and then
// back. It passes a cycle's edge once, and another tour passes it the other way. Pointer doubling
// finds each edge's tour and its place there, in log2(edges) steps. Invariant: the lowest slot
// picks each root and each cycle's direction, so the result does not depend on the circular orders,
// nor on the order of the edges.
#pragma once

#include "lplb/balance/copies.h"

namespace lplb::balance {

// An edge with its neighbours among its split's edges, which form a circle.
struct Link {
  LPLB_HOST_DEVICE static Link of(const Copies& copies, int at) {
    const Edge edge = copies.edges[at];
    const Split split = copies.splits[edge.split()];
    return {edge, split, (at > split.begin ? at : split.end) - 1,
            at + 1 < split.end ? at + 1 : split.begin};
  }

  Edge edge;
  Split split;
  int before, after;
};

class Orientation {
 public:
  LPLB_HOST_DEVICE Orientation(Arena& arena, const Copies& copies)
      : c_(copies),
        ranks_(arena.take<AtRank>(c_.shape.ranks)),
        edges_(arena.take<AtEdge>(kMaxForestEdges)),
        places_(arena.take<Place>(2 * kMaxForestEdges)) {}

  // Completes the index with its form and its roles. Begins after a barrier, and ends with one.
  template <class Team>
  LPLB_HOST_DEVICE void run(const Team& team) const {
    const Copies::Sizes sizes = *c_.sizes;
    team.each(c_.shape.ranks, [&](int rank) { ranks_[rank] = {kNone, 0}; });
    team.sync();
    const bool has_few_edges = sizes.edges <= min(+kMaxForestEdges, sizes.splits + sizes.linked);
    const bool is_near_forest = has_few_edges && find_roles(team, sizes.edges);
    team.each(1, [&](int) {
      c_.sizes->form = is_near_forest ? Copies::Form::kNearForest : Copies::Form::kGeneral;
    });
    team.sync();
  }

 private:
  static constexpr uint32_t kNone = ~0u;
  static constexpr int kField = 1 << 10;  // holds an edge's index, or twice a distance
  static_assert(2 * kMaxForestEdges < kField);

  struct alignas(8) AtRank {
    uint32_t last_edge, children;
  };
  struct alignas(16) AtEdge {
    uint32_t next_at_rank;
    uint32_t root;            // of the tour that this edge names: its lowest edge on a cycle
    uint32_t cycle, parents;  // of the split that this edge begins
  };

  // Of the way along an edge from its rank to its split. The way back follows that of `before`.
  struct alignas(8) Place {
    LPLB_HOST_DEVICE uint32_t tour() const { return lowest / kField % kField; }
    // These fall along the tour.
    LPLB_HOST_DEVICE uint32_t way_up() const { return way_back() + 1; }
    LPLB_HOST_DEVICE uint32_t way_back() const { return lowest % kField * 2; }

    uint32_t lowest;  // the slot, index and distance of the lowest edge before `ahead`
    uint32_t ahead;
  };

  LPLB_HOST_DEVICE static uint32_t fields(uint32_t slot, uint32_t middle, uint32_t low) {
    return (slot * kField + middle) * kField + low;
  }

  // False if a rank would get two children, or a split two parents. No barrier at the end.
  template <class Team>
  LPLB_HOST_DEVICE bool find_roles(const Team& team, int edges) const {
    typename Team::template Own<Link, kMaxForestEdges> links(edges);
    links.each([&](int at, Link& link) {
      link = Link::of(c_, at);
      edges_[at] = {team.swap(ranks_[link.edge.rank()].last_edge, at), kNone, kNone, 0};
    });
    team.sync();
    const Place* const places = follow_tours(team, links);
    links.each(
        [&](int at, Link& link) { mark_cycle(team, link, places[at], places[link.before]); });
    team.sync();
    bool clashes = false;
    links.each([&](int at, Link& link) {
      const bool is_child = leads_to_root(places[at], places[link.before]);
      c_.roles[at] = {int16_t(edges_[link.split.begin].cycle), is_child, false};
      uint32_t& taken =
          is_child ? ranks_[link.edge.rank()].children : edges_[link.split.begin].parents;
      clashes |= team.add(taken, 1) != 0;
    });
    if (team.any(clashes)) return false;
    links.each(
        [&](int at, Link& link) { c_.roles[at].is_on_root = !ranks_[link.edge.rank()].children; });
    return true;
  }

  template <class Team, class Links>
  LPLB_HOST_DEVICE const Place* follow_tours(const Team& team, Links& links) const {
    links.each([&](int at, Link& link) {
      const uint32_t next = edges_[link.after].next_at_rank;
      const uint32_t last = ranks_[c_.edges[link.after].rank()].last_edge;
      places_[at] = {fields(link.edge.slot(), at, 0), next != kNone ? next : last};
    });
    team.sync();
    int from = 0;
    LPLB_ROLLED
    for (int span = 1; span < links.size(); span *= 2, from ^= kMaxForestEdges) {
      links.each([&](int at, Link&) {
        const Place mine = places_[from + at], next = places_[from + mine.ahead];
        places_[(from ^ kMaxForestEdges) + at] = {min(mine.lowest, next.lowest + span), next.ahead};
      });
      team.sync();
    }
    return places_ + from;
  }

  template <class Team>
  LPLB_HOST_DEVICE void mark_cycle(const Team& team, const Link& link, Place up, Place back) const {
    if (up.tour() == back.tour()) return;
    team.lower(edges_[up.tour()].root, fields(link.edge.slot(), 0, up.way_up()));
    team.lower(edges_[back.tour()].root, fields(link.edge.slot(), 0, back.way_back()));
    team.lower(edges_[link.split.begin].cycle, min(up.tour(), back.tour()));
  }

  // A cycle runs up its lowest edge. A tree's root is the rank of its lowest edge.
  LPLB_HOST_DEVICE bool leads_to_root(Place up, Place back) const {
    const uint32_t root = edges_[up.tour()].root, start = root != kNone ? root : 1;
    if (up.tour() != back.tour()) return root % 2;
    return (start - up.way_up()) % kField > (start - back.way_back()) % kField;
  }

  const Copies c_;
  AtRank* const ranks_;
  AtEdge* const edges_;
  Place* const places_;  // two sets, which take turns
};

}  // namespace lplb::balance
