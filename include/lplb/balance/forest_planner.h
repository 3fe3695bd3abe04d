// The best plan by eliminating leaves first, where Orientation succeeds. That is so for most
// placements with up to one spare slot a rank.
//
// A split's tiles go round its edges, from the parent to the parent. Each child takes as many as
// its rank has room for, and the parent's rank must take the rest. All edges do that at once, again
// and again, until nothing changes.
// Invariant: an edge passes on no more than any plan within the limit must, and knows how many
// ranks lie behind that amount. So a rank that must take too much, or a cycle that holds too much,
// proves by how much the limit has to rise: a step of Newton's method.
#pragma once

#include "lplb/balance/orientation.h"
#include "lplb/balance/plan.h"

namespace lplb::balance {

class ForestPlanner {
 public:
  LPLB_HOST_DEVICE ForestPlanner(Arena& arena, const Copies& copies, const Plan& plan)
      : c_(copies),
        p_(plan),
        arrived_(arena.take<Amount>(2 * c_.shape.ranks)),
        passed_(arena.take<Amount>(kMaxForestEdges)),
        on_cycle_(arena.take<Amount>(kMaxForestEdges)) {}

  // For a near-forest. After Plan::sum_up(), with no barrier needed between. If it returns false it
  // has changed nothing. No barrier at the end.
  template <class Team>
  LPLB_HOST_DEVICE bool run(const Team& team) const {
    team.each_from_the_end(c_.shape.ranks,
                           [&](int rank) { arrived_[2 * rank] = arrived_[2 * rank + 1] = {}; });
    typename Team::template Own<Member, kMaxForestEdges> members(c_.sizes->edges);
    members.each([&](int at, Member& member) { begin(at, member); });
    team.sync();
    int limit = p_.first_limit(c_);
    if (!limit) return false;
    team.each(1, [&](int) { *p_.peak = limit; });
    LPLB_ROLLED
    for (int rise = 0;; limit += rise) {
      take_turns(team, members, limit, rise);
      bool changes = false;
      members.each([&](int, Member& member) { changes |= check(team, member, limit); });
      changes = team.any(changes);
      rise = *p_.peak - limit;
      if (!rise && !changes) break;
    }
    members.each([&](int, Member& member) {
      p_.give(team, member.edge, member.carried - (member.is_child ? member.passed[1].tiles : 0));
    });
    return true;
  }

 private:
  static constexpr int kTurns = 6;  // between checks, each of which costs about as much as these
  static_assert(kTurns % 2 == 0 && kTurns > 2);

  struct alignas(8) Amount {
    uint32_t tiles;
    uint32_t ranks;  // if the limit rises by one, each of them takes a tile more
  };

  struct Member : Link, Role {
    int fixed;        // tiles of its rank
    int least, most;  // tiles that it passes on; a parent passes on all
    int next_rank;
    bool watches_rank;  // else it watches its cycle
    uint32_t carried;   // from the edge before
    Amount arrived, passed[2], added_to_cycle;
  };

  LPLB_HOST_DEVICE void begin(int at, Member& member) const {
    static_cast<Link&>(member) = Link::of(c_, at);
    static_cast<Role&>(member) = c_.roles[at];
    member.fixed = p_.fixed[member.edge.rank()];
    member.most = p_.tile.ceil(p_.total(member.split.expert));
    member.least = member.is_child ? 0 : member.most;
    member.next_rank = c_.edges[member.after].rank();
    member.watches_rank = member.is_child || member.is_on_root;
    member.arrived = member.passed[0] = member.passed[1] = {};
    member.added_to_cycle = on_cycle_[at] = {};
  }

  // A turn reads one of each rank's two sums, and writes the other.
  template <class Team, class Members>
  LPLB_HOST_DEVICE void take_turns(const Team& team, Members& members, int limit, int rise) const {
    LPLB_UNROLLED
    for (int turn = 0; turn < kTurns; ++turn) {
      members.each([&](int at, Member& member) {
        Amount& arrived = member.arrived;
        if (turn == 0)
          arrived.tiles -= min<uint64_t>(arrived.tiles, uint64_t(rise) * arrived.ranks);
        else
          arrived = arrived_[2 * member.edge.rank() + 1 - turn % 2];
        const int excess = int(arrived.tiles) + (member.fixed - limit);
        const int tiles = min(max(excess, member.least), member.most);
        const Amount amount{uint32_t(tiles), tiles > member.least ? arrived.ranks + 1 : 0};
        replace(team, arrived_[2 * member.next_rank + turn % 2], member.passed[turn % 2], amount);
        if (turn < kTurns - 1) return;
        passed_[at] = amount;
        add_to_cycle(team, member, limit);
      });
      team.sync();
    }
  }

  // What goes round a cycle cancels in this sum. It leaves the cycle's ranks and those that pass
  // tiles to them, with all the tiles that only they can hold.
  template <class Team>
  LPLB_HOST_DEVICE void add_to_cycle(const Team& team, Member& member, uint32_t limit) const {
    if (!member.is_child || member.cycle < 0) return;
    const uint32_t behind = member.arrived.ranks - member.passed[0].ranks;
    const uint32_t kept = member.fixed + member.arrived.tiles - member.passed[0].tiles;
    replace(team, on_cycle_[member.cycle], member.added_to_cycle,
            {kept + behind * limit, behind + 1});
  }

  // Raises the peak as far as it can prove. Returns whether the last turn changed its tiles.
  template <class Team>
  LPLB_HOST_DEVICE bool check(const Team& team, Member& member, uint32_t limit) const {
    const Amount arrived = member.arrived = arrived_[2 * member.edge.rank() + 1];
    const Amount before = passed_[member.before], optional = member.is_child ? before : Amount{};
    member.carried = before.tiles;
    Amount held = on_cycle_[max<int>(member.cycle, 0)];
    if (member.watches_rank) {
      const uint32_t behind = arrived.ranks - optional.ranks;
      held = {member.fixed + arrived.tiles - optional.tiles, behind + 1};
    }
    const int64_t excess = held.tiles - int64_t(limit) * (member.watches_rank ? 1 : held.ranks);
    if (excess > 0) team.raise(*p_.peak, limit + ceil_div(uint32_t(excess), held.ranks));
    return member.passed[0].tiles != member.passed[1].tiles;
  }

  template <class Team>
  LPLB_HOST_DEVICE static void replace(const Team& team, Amount& sum, Amount& part, Amount fresh) {
    team.add(sum.tiles, fresh.tiles - part.tiles);
    team.add(sum.ranks, fresh.ranks - part.ranks);
    part = fresh;
  }

  const Copies c_;
  const Plan p_;
  Amount* const arrived_;  // at each rank, twice
  Amount* const passed_;   // by each edge, in the last turn
  Amount* const on_cycle_;
};

}  // namespace lplb::balance
