#include "placement/repair.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <tuple>

#include "placement/first_by.h"
#include "placement/levels.h"

namespace lplb::placement {
namespace {

// The expert of `hot` is copied to `spare`, and then that slot is swapped with `cold`. Either half
// may be missing; with no copy, `hot` itself is swapped.
struct Change {
  int hot, spare, cold;
  double promise;  // a guess that only orders changes of one kind

  int swapped() const { return spare == kEmpty ? hot : spare; }

  void apply(Levels& levels) const {
    if (spare != kEmpty) levels.copy(hot, spare);
    if (cold != kEmpty) levels.swap(swapped(), cold);
  }
};

class Search {
 public:
  Search(const Repair& repair, const std::vector<int>& start)
      : repair_(repair),
        per_rank_(start.size() / repair.ranks),
        mean_(std::reduce(repair.weights.begin(), repair.weights.end()) / repair.ranks),
        now_(repair.weights, start, repair.ranks),
        trial_(now_) {}

  std::vector<int> run() {
    std::vector<int> best;
    double best_cost = 0;
    for (int steps = 0; steps < slots(); ++steps) {
      survey();
      const double cost = std::max(peak_ / mean_, repair_.goal) + repair_.move_price * moves_;
      if (steps == 0 || cost < best_cost) best = now_.phy2log(), best_cost = cost;
      if (peak_ <= goal() + kNoLoad) break;
      std::optional<Change> change = choose(kFewTries);
      if (!change) change = choose(kManyTries);
      if (!change) break;
      change->apply(now_);
    }
    return best;
  }

 private:
  static constexpr size_t kFewTries = 4, kManyTries = 32;  // of each kind of change

  int slots() const { return repair_.previous.size(); }
  int held(int slot) const { return now_.phy2log()[slot]; }
  double goal() const { return repair_.goal * mean_; }
  double load_at(int slot) const { return now_.loads()[now_.rank_of(slot)]; }
  bool is_hot(int slot) const { return load_at(slot) > peak_ - 1e-6 * mean_; }
  bool crosses(int expert, int slot) const {
    return expert != kEmpty && repair_.homes[expert] != slot / (slots() / repair_.nodes);
  }

  void survey() {
    now_.level();
    peak_ = std::ranges::max(now_.loads());
    excess_ = moves_ = crossing_ = 0;
    for (const double load : now_.loads())
      if (load > goal()) excess_ += (load - goal()) * (load - goal());
    for (int slot = 0; slot < slots(); ++slot)
      moves_ += held(slot) != repair_.previous[slot], crossing_ += crosses(held(slot), slot);
  }

  // Calls `visit(slot, expert)` for each slot that changes.
  template <class Visit>
  void each_write(const Change& change, Visit visit) const {
    if (change.cold == kEmpty) return visit(change.spare, held(change.hot));
    visit(change.cold, held(change.hot)), visit(change.swapped(), held(change.cold));
  }

  int added_moves(const Change& change) const {
    int added = 0;
    each_write(change, [&](int slot, int expert) {
      added += (expert != repair_.previous[slot]) - (held(slot) != repair_.previous[slot]);
    });
    return added;
  }

  bool is_allowed(const Change& change) const {
    bool allowed = moves_ + added_moves(change) <= repair_.max_moves;
    int crossing = crossing_;
    each_write(change, [&](int slot, int expert) {
      const auto rank = now_.phy2log().begin() + now_.rank_of(slot) * per_rank_;
      allowed &= expert == kEmpty || std::find(rank, rank + per_rank_, expert) == rank + per_rank_;
      crossing += crosses(expert, slot) - crosses(held(slot), slot);
      allowed &= keeps_a_home(held(slot), change);
    });
    return allowed && crossing <= std::max(crossing_, repair_.max_crossing);
  }

  bool keeps_a_home(int expert, const Change& change) const {
    if (expert == kEmpty || repair_.nodes == 1) return true;
    int before = 0, gained = 0;
    now_.each_slot_of(expert, [&](int slot) { before += !crosses(expert, slot); });
    each_write(change, [&](int slot, int written) {
      if (!crosses(expert, slot)) gained += (written == expert) - (held(slot) == expert);
    });
    return before == 0 || before + gained > 0;
  }

  std::vector<Change> candidates(size_t tries) const {
    std::vector<int> hot, spare, cold;
    for (int slot = 0; slot < slots(); ++slot) {
      if (is_hot(slot) && now_.share(slot) > kNoLoad) hot.push_back(slot);
      if (now_.is_spare(slot)) spare.push_back(slot);
    }
    hot = first_by(hot, 4 * tries, [&](int slot) { return std::pair(-now_.share(slot), slot); });
    if (hot.empty()) return {};
    // Where few copies may cross, the coldest slots of other nodes are of no use.
    const bool may_cross = crossing_ < repair_.max_crossing;
    for (int slot = 0; slot < slots(); ++slot)
      if (!is_hot(slot) && (may_cross || !crosses(held(hot[0]), slot))) cold.push_back(slot);
    cold = first_by(cold, 8 * tries,
                    [&](int slot) { return std::tuple(load_at(slot), now_.share(slot), slot); });

    // A relay copies a hot expert to a cold rank whose own expert leaves for a spare slot.
    std::vector<Change> copies, swaps, relays;
    for (const int from : std::span(hot).first(std::min(hot.size(), tries / 2))) {
      const double share = now_.share(from);
      for (const int to : spare)
        if (!is_hot(to))
          copies.push_back(
              {from, to, kEmpty, std::min(share, peak_ - load_at(to)) - now_.share(to)});
    }
    for (const int from : hot)
      for (const int to : cold) {
        const double moved = now_.share(from) - now_.share(to);
        const double gap = peak_ - load_at(to);
        // A rank that shares experts can pass on what it gets, and so take more than the gap.
        if (moved > 0 && moved < 2 * gap)
          swaps.push_back({from, kEmpty, to, moved * (gap - moved)});
      }
    const auto idlest = [&](int slot) { return std::tuple(now_.share(slot), load_at(slot), slot); };
    for (const int via : first_by(spare, tries, idlest))
      for (const int to : cold)
        if (now_.rank_of(via) != now_.rank_of(to))
          relays.push_back({hot[0], via, to, -load_at(to) - now_.share(to) - now_.share(via)});

    std::vector<Change> chosen;
    const auto take_best = [&](std::vector<Change>& kind, size_t count) {
      std::ranges::make_heap(kind, {}, &Change::promise);
      for (; count && !kind.empty(); kind.pop_back()) {
        std::ranges::pop_heap(kind, {}, &Change::promise);
        if (is_allowed(kind.back())) chosen.push_back(kind.back()), --count;
      }
    };
    take_best(copies, 2 * tries), take_best(swaps, tries), take_best(relays, tries);
    return chosen;
  }

  std::optional<Change> choose(size_t tries) {
    std::optional<Change> best;
    double best_gain = 1e-3 * (peak_ - goal()) * (peak_ - goal());
    for (const Change& change : candidates(tries)) {
      const double cost = std::max(added_moves(change), 1);
      if (excess_ / cost <= best_gain) continue;
      change.apply(trial_ = now_);
      const double gain = (excess_ - trial_.excess_over(goal())) / cost;
      if (gain > best_gain) best = change, best_gain = gain;
    }
    return best;
  }

  const Repair& repair_;
  const int per_rank_;
  const double mean_;
  Levels now_, trial_;
  double peak_, excess_;
  int moves_, crossing_;
};

}  // namespace

std::vector<int> Repair::seated(std::vector<int> phy2log) const {
  const int per_rank = phy2log.size() / ranks;
  for (int slot = 0; slot < std::ssize(phy2log); ++slot) {
    const int first = slot / per_rank * per_rank;
    for (int other = first; other < first + per_rank && phy2log[slot] != previous[slot]; ++other)
      if (phy2log[other] == previous[slot] && phy2log[other] != previous[other])
        std::swap(phy2log[slot], phy2log[other]);
  }
  return phy2log;
}

std::vector<int> Repair::run(const std::vector<int>& start) const {
  return seated(Search(*this, seated(start)).run());
}

}  // namespace lplb::placement
