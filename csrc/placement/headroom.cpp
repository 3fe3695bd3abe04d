#include "placement/headroom.h"

#include <algorithm>
#include <numeric>

#include "placement/first_by.h"
#include "placement/levels.h"
#include "placement/risk.h"

namespace lplb::placement {
namespace {

constexpr size_t kTries = 8;         // slots or ranks that a step tries to relieve
constexpr double kLeastGain = 1e-3;  // in risk, for which a slot is worth moving

class Search {
 public:
  Search(const Headroom& task, const std::vector<int>& previous)
      : task_(task),
        per_rank_(previous.size() / task.ranks),
        phy2log_(previous),
        risk_(task.forecast, previous, task.ranks),
        trial_(risk_) {}

  std::vector<int> run() {
    for (int left = task_.max_moves; left > 0;) {
      const Change copy = best_copy(), swap = left >= 2 ? best_swap() : Change{};
      if (std::max(copy.gain, swap.gain / 2) <= kLeastGain) break;
      if (copy.gain >= swap.gain / 2) {
        risk_.remove_copy(phy2log_[copy.slot], rank_of(copy.slot));
        risk_.add_copy(phy2log_[copy.other], rank_of(copy.slot));
        phy2log_[copy.slot] = phy2log_[copy.other];
        left -= 1;
      } else {
        risk_.swap(phy2log_[swap.slot], phy2log_[swap.other]);
        std::swap(phy2log_[swap.slot], phy2log_[swap.other]);
        left -= 2;
      }
      risk_.survey();
    }
    return phy2log_;
  }

 private:
  // `slot` gets the expert of `other`. In a swap, `other` gets that of `slot`.
  struct Change {
    double gain = 0;
    int slot, other;
  };

  int rank_of(int slot) const { return slot / per_rank_; }
  int node_of(int rank) const { return rank / (task_.ranks / task_.nodes); }
  int copies_at(int slot) const {
    return phy2log_[slot] == kEmpty ? 0 : risk_.holders(phy2log_[slot]).size();
  }
  bool is_spare(int slot) const {
    const auto is_near = [&](int rank) { return node_of(rank) == node_of(rank_of(slot)); };
    return copies_at(slot) > 1 && std::ranges::count_if(risk_.holders(phy2log_[slot]), is_near) > 1;
  }

  // Tries the copies that are needed least, for the experts that need one most.
  Change best_copy() {
    std::vector<int> spare;
    std::vector<std::vector<int>> needy(task_.nodes);  // by node, the first slot of each expert
    for (int slot = 0; slot < std::ssize(phy2log_); ++slot) {
      if (is_spare(slot)) spare.push_back(slot);
      if (copies_at(slot) && risk_.holders(phy2log_[slot])[0] == rank_of(slot))
        needy[node_of(rank_of(slot))].push_back(slot);
    }
    const auto load_a_copy = [&](int slot, int more) {
      return task_.forecast[phy2log_[slot]] / (copies_at(slot) + more);
    };
    for (std::vector<int>& slots : needy)
      slots = first_by(slots, 2 * kTries,
                       [&](int slot) { return std::pair(-load_a_copy(slot, 0), slot); });
    spare =
        first_by(spare, kTries, [&](int slot) { return std::pair(load_a_copy(slot, -1), slot); });
    Change best;
    for (const int slot : spare) {
      const int rank = rank_of(slot);
      trial_ = risk_;
      trial_.remove_copy(phy2log_[slot], rank), trial_.survey();
      for (const int other : needy[node_of(rank)]) {
        const int expert = phy2log_[other];
        if (std::ranges::count(risk_.holders(expert), rank)) continue;
        const double gain = risk_.value() - trial_.value() + trial_.gain_of_copy(expert, rank);
        if (gain > best.gain) best = {gain, slot, other};
      }
    }
    return best;
  }

  // Tries the ranks on which load costs most, with all others of their node.
  Change best_swap() const {
    std::vector<int> ranks(task_.ranks);
    std::iota(ranks.begin(), ranks.end(), 0);
    const int per_node = phy2log_.size() / task_.nodes;
    Change best;
    for (const int rank :
         first_by(ranks, kTries, [&](int rank) { return std::pair(-risk_.price(rank), rank); }))
      for (int slot = rank * per_rank_; slot < (rank + 1) * per_rank_; ++slot) {
        if (copies_at(slot) != 1) continue;
        const int first = node_of(rank) * per_node;
        for (int other = first; other < first + per_node; ++other) {
          if (copies_at(other) != 1) continue;
          const double gain = risk_.gain_of_swap(phy2log_[slot], phy2log_[other]);
          if (gain > best.gain) best = {gain, slot, other};
        }
      }
    return best;
  }

  const Headroom& task_;
  const int per_rank_;
  std::vector<int> phy2log_;
  Risk risk_, trial_;
};

}  // namespace

std::vector<int> Headroom::run(const std::vector<int>& previous) const {
  return Search(*this, previous).run();
}

}  // namespace lplb::placement
