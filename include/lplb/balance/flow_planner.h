// Moves tiles between copies until the peak is the least possible: a maximum flow.
//
// Invariant: `limit` is a proven lower bound on the peak, so a plan that meets it is the best.
// A round searches breadth first from the ranks under the limit. Then each rank, the deepest first,
// passes its excess one step towards them. If a rank over the limit is not reached, the unreached
// ranks can shed nothing, and their mean is a higher bound.
//
// Along a chain of small rooms such rounds fill one rank each. So when they drag on, a "sweep"
// takes a tree of all ranks around the busiest, and each, leaves first, gives or takes until it is
// at the limit. That settles a tree at once. At one limit sweeps get ever rarer, so the rounds
// still end.
//
// A Graph supplies the search: WarpGraph on sets that are words, ListGraph on queues. Both give the
// same steps, so every device makes the same plan. It has
//   team                       whose members all call each function
//   each_rank(visit)           for the linked ranks
//   search(is_root, is_sought, along_empty_edges) -> Found; it stops at the last sought rank
//   each_unreached(visit)      after a search
//   find_steps()               after a search; a rank's step is along its lowest split that is one
//                              level up, to the lowest rank there
//   each_step(visit), each_step_at(level, visit)
#pragma once

#include "lplb/balance/plan.h"

namespace lplb::balance {

struct Found {
  int levels;
  bool all;  // of the sought ranks
};

// Spreading a split's tiles over its roots costs most of a round, so it is only for more than
// these.
constexpr int kFewRoots = 3;

struct Step {
  Edge from, to;
  bool has_choice;  // `to` is on a root, and the split has more than kFewRoots
  int least, most;  // tiles that it may pass; the planner sets these and `moved`
  int moved;
};

// FlowPlanner's own memory.
struct Rooms {
  LPLB_HOST_DEVICE Rooms(Arena& arena, const Shape& shape)
      : of_rank(arena.take<int>(shape.ranks)), arrived(arena.take<int>(shape.max_splits())) {}

  int* of_rank;  // how far it was under the limit when the round began
  int* arrived;  // at each split's first root, by steps that have a choice
};

template <class Graph>
class FlowPlanner {
 public:
  LPLB_HOST_DEVICE FlowPlanner(Graph& graph, const Copies& copies, const Plan& plan,
                               const Rooms& rooms)
      : g_(graph), c_(copies), p_(plan), rooms_(rooms) {}

  // After Plan::guess_splits() and a barrier. No barrier at the end.
  LPLB_HOST_DEVICE void run() {
    limit_ = p_.first_limit(c_);
    if (!limit_) return;
    g_.team.each(c_.sizes->splits, [&](int split) { rooms_.arrived[split] = 0; });
    int patience = kPatience, patience_after_raise = kPatience;
    for (int round = 0; is_any_over(); ++round) {
      const bool sweeps = patience-- == 0;
      const int root = sweeps ? busiest() : -1;
      const Found found =
          g_.search([&](int rank) { return sweeps ? rank == root : load(rank) < limit_; },
                    [&](int rank) { return sweeps || load(rank) > limit_; }, sweeps);
      if (sweeps) patience = round, patience_after_raise = 0;
      if (sweeps || found.all) {
        settle(found.levels, sweeps);
      } else {
        raise_limit();
        patience = patience_after_raise;
      }
    }
    g_.team.each(1, [&](int) { *p_.peak = limit_; });
  }

 private:
  // A sweep costs about as much as this many rounds.
  static constexpr int kPatience = 5;

  LPLB_HOST_DEVICE int load(int rank) const { return p_.load[rank]; }

  LPLB_HOST_DEVICE bool is_any_over() const {
    bool over = false;
    g_.each_rank([&](int rank) { over |= (rooms_.of_rank[rank] = limit_ - load(rank)) < 0; });
    return g_.team.any(over);
  }

  LPLB_HOST_DEVICE int busiest() const {
    uint32_t most = 0, last = 0;
    g_.each_rank([&](int rank) { most = max(most, p_.load[rank]); });
    g_.team.maxima(most);
    g_.each_rank([&](int rank) { last = p_.load[rank] == most ? rank : last; });
    g_.team.maxima(last);
    return last;
  }

  LPLB_HOST_DEVICE void raise_limit() {
    uint32_t count = 0, sum = 0;
    g_.each_unreached([&](int rank) { ++count, sum += load(rank); });
    g_.team.sums(count, sum);
    limit_ = ceil_div(sum, count);
  }

  // Only the loads pass from level to level. The quotas follow afterwards, all at once.
  LPLB_HOST_DEVICE void settle(int levels, bool sweeps) {
    g_.find_steps();
    g_.each_step([&](Step& step) {
      step.most = p_.quotas[step.from.slot()], step.least = 0;
      if (sweeps)  // all the other holders may take from the same copy
        step.least = -int(p_.quotas[step.to.slot()] / (c_.splits[step.to.split()].holders() - 1));
    });
    g_.team.sync();
    LPLB_ROLLED
    for (int level = levels; level; --level) {
      g_.each_step_at(level, [&](Step& step) {
        const int held = load(step.from.rank());
        step.moved = min(max(held - limit_, step.least), step.most);
        g_.team.add(p_.load[step.to.rank()], step.moved);
        p_.load[step.from.rank()] = held - step.moved;
      });
      g_.team.sync();
    }
    bool may_spread = false;
    g_.each_step([&](Step& step) {
      p_.quotas[step.from.slot()] = step.most - step.moved;
      g_.team.add(p_.quotas[step.to.slot()], step.moved);
      if (step.has_choice && step.moved)
        g_.team.add(rooms_.arrived[step.to.split()], step.moved), may_spread = true;
    });
    if (!g_.team.any(may_spread)) return;
    g_.team.each(c_.sizes->splits, [&](int split) { spread(split); });
    g_.team.sync();
  }

  // What overfills a split's first root goes on to its other roots. With one root a round, an
  // expert on hundreds of ranks would take hundreds of rounds.
  LPLB_HOST_DEVICE void spread(int index) const {
    int left = rooms_.arrived[index];
    if (!left) return;
    rooms_.arrived[index] = 0;
    const Split split = c_.splits[index];
    int first = -1;
    LPLB_ROLLED
    for (int at = split.begin; at < split.end && left; ++at) {
      const Edge edge = c_.edges[at];
      const int tiles = min(left, rooms_.of_rank[edge.rank()]);
      if (tiles <= 0) continue;
      left -= tiles;
      if (first < 0)
        first = at;
      else
        change(c_.edges[first], -tiles), change(edge, tiles);
    }
  }

  LPLB_HOST_DEVICE void change(Edge edge, int tiles) const {
    p_.quotas[edge.slot()] += tiles;
    g_.team.add(p_.load[edge.rank()], tiles);
  }

  Graph& g_;
  const Copies& c_;
  const Plan& p_;
  const Rooms& rooms_;
  int limit_ = 0;
};

}  // namespace lplb::balance
