// FlowPlanner's Graph for any placement and any Team: a search by levels, with queues.
//
// A rank's label is its level and then the split by which it was reached. The least label wins, so
// the order of the queues changes no result. A search takes time in proportion to the slots.
#pragma once

#include "lplb/balance/flow_planner.h"

namespace lplb::balance {

struct Queues {
  struct Lengths {
    int ranks, splits, missing;  // the last are sought, and not reached yet
  };

  LPLB_HOST_DEVICE Queues(Arena& arena, const Shape& shape)
      : lengths(arena.take<Lengths>(1)),
        ranks(arena.take<uint16_t>(shape.ranks)),
        splits(arena.take<uint16_t>(shape.max_splits())),
        level_end(arena.take<uint16_t>(shape.ranks + 1)),
        label(arena.take<uint32_t>(shape.ranks)),
        split_level(arena.take<uint32_t>(shape.max_splits())),
        steps(arena.take<Step>(shape.ranks)) {}

  Lengths* lengths;
  uint16_t *ranks, *splits, *level_end;
  uint32_t *label, *split_level;
  Step* steps;  // by rank
};

template <class Team>
class ListGraph {
 public:
  LPLB_HOST_DEVICE ListGraph(const Team& team, const Copies& copies, const Plan& plan,
                             const Queues& queues)
      : team(team), c_(copies), quotas_(plan.quotas), q_(queues) {}

  template <class Visit>
  LPLB_HOST_DEVICE void each_rank(Visit visit) const {
    team.each(c_.sizes->linked, [&](int vertex) { visit(c_.rank_of_vertex[vertex]); });
  }

  template <class IsRoot, class IsSought>
  LPLB_HOST_DEVICE Found search(IsRoot is_root, IsSought is_sought, bool along_empty_edges) const {
    Queues::Lengths& lengths = *q_.lengths;
    team.each(1, [&](int) { lengths = {}; });
    team.each(c_.sizes->splits, [&](int split) { q_.split_level[split] = kUnreached; });
    team.sync();
    each_rank([&](int rank) {
      q_.label[rank] = is_root(rank) ? 0 : kUnreached;
      if (is_root(rank))
        q_.ranks[team.add(lengths.ranks, 1)] = rank;
      else if (is_sought(rank))
        team.add(lengths.missing, 1);
    });
    team.sync();
    for (int level = 0, begin = 0, first_split = 0;; ++level) {
      const int end = lengths.ranks;
      team.each(1, [&](int) { q_.level_end[level] = end; });
      if (!lengths.missing || begin == end) return {level, !lengths.missing};
      reach_splits(begin, end, level + 1);
      team.sync();
      const int last_split = lengths.splits;
      team.each(last_split - first_split, [&](int i) {
        each_edge(q_.splits[first_split + i], [&](Edge edge) {
          if (!along_empty_edges && !quotas_[edge.slot()]) return;
          if (team.lower(q_.label[edge.rank()], label_of(level + 1, edge)) != kUnreached) return;
          q_.ranks[team.add(lengths.ranks, 1)] = edge.rank();
          if (is_sought(edge.rank())) team.add(lengths.missing, -1);
        });
      });
      team.sync();
      begin = end, first_split = last_split;
    }
  }

  template <class Visit>
  LPLB_HOST_DEVICE void each_unreached(Visit visit) const {
    each_rank([&](int rank) {
      if (q_.label[rank] == kUnreached) visit(rank);
    });
  }

  LPLB_HOST_DEVICE void find_steps() const {
    team.each(q_.lengths->splits, [&](int i) {
      const int split = q_.splits[i], level = q_.split_level[split];
      Edge to{};
      int choices = 0;
      each_edge(split, [&](Edge edge) {
        if (int(q_.label[edge.rank()] / kMaxExperts) + 1 == level && !choices++) to = edge;
      });
      each_edge(split, [&](Edge edge) {
        if (q_.label[edge.rank()] == label_of(level, edge))
          q_.steps[edge.rank()] = {edge, to, level == 1 && choices > kFewRoots};
      });
    });
    team.sync();
  }

  template <class Visit>
  LPLB_HOST_DEVICE void each_step(Visit visit) const {
    each_queued(q_.level_end[0], q_.lengths->ranks, visit);
  }
  template <class Visit>
  LPLB_HOST_DEVICE void each_step_at(int level, Visit visit) const {
    each_queued(q_.level_end[level - 1], q_.level_end[level], visit);
  }

  const Team& team;

 private:
  static constexpr uint32_t kUnreached = ~0u;

  LPLB_HOST_DEVICE static uint32_t label_of(int level, Edge edge) {
    return level * kMaxExperts + edge.split();
  }

  LPLB_HOST_DEVICE void reach_splits(int begin, int end, int level) const {
    const int per_rank = c_.shape.per_rank.value();
    team.each((end - begin) * per_rank, [&](int job) {
      const int place = c_.shape.rank_of(job);
      const int expert = c_.expert_in[(q_.ranks[begin + place] - place) * per_rank + job];
      const int split = expert < 0 ? -1 : c_.experts[expert].split();
      if (split >= 0 && team.lower(q_.split_level[split], level) == kUnreached)
        q_.splits[team.add(q_.lengths->splits, 1)] = split;
    });
  }

  template <class Visit>
  LPLB_HOST_DEVICE void each_edge(int index, Visit visit) const {
    const Split split = c_.splits[index];
    LPLB_ROLLED
    for (int at = split.begin; at < split.end; ++at) visit(c_.edges[at]);
  }

  template <class Visit>
  LPLB_HOST_DEVICE void each_queued(int begin, int end, Visit visit) const {
    team.each(end - begin, [&](int i) { visit(q_.steps[q_.ranks[begin + i]]); });
  }

  const Copies& c_;
  const uint32_t* const quotas_;
  const Queues& q_;
};

}  // namespace lplb::balance
