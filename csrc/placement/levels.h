// A placement with a split of each expert's load among its copies, which can be levelled.
//
// Levelling pushes load along chains of shared experts until no rank can pass any to a lighter one.
// It tries to bring a set of ranks to its mean. Those that get stuck above it form a closed set,
// and both parts are levelled on their own.
// Invariant: the shares of an expert's slots add up to its weight.
#pragma once

#include <span>
#include <vector>

namespace lplb::placement {

inline constexpr int kEmpty = -1;
inline constexpr double kNoLoad = 1e-9;  // where the mean weight is 1

class Levels {
 public:
  Levels(std::span<const double> weights, const std::vector<int>& phy2log, int ranks);

  // The expert of `from` also gets the slot `to`, which must be spare.
  void copy(int from, int to);
  void swap(int first, int second);

  void level();
  // The sum of the squared loads above `goal`. Levels only the ranks that cannot get below it.
  double excess_over(double goal);

  // Whether no expert would be lost with this slot.
  bool is_spare(int slot) const { return held_[slot] == kEmpty || copies_[held_[slot]] > 1; }
  template <class Visit>
  void each_slot_of(int expert, Visit visit) const {
    for (int slot = first_[expert]; slot != kEmpty; slot = next_[slot]) visit(slot);
  }

  const std::vector<int>& phy2log() const { return held_; }
  const std::vector<double>& loads() const { return loads_; }
  double share(int slot) const { return shares_[slot]; }
  int rank_of(int slot) const { return ranks_of_[slot]; }

 private:
  struct Step {
    int from, to;  // slots of one expert
  };

  void link(int slot, int expert, double share);
  void unlink(int slot);
  void level(std::span<int> ranks);
  size_t drain(std::span<int> ranks, double height);
  bool spill(int source, double height);
  void push(int source, int sink, double height);

  int per_rank_;
  std::vector<int> held_, next_, ranks_of_;  // by slot
  std::vector<double> shares_, loads_;
  std::vector<int> first_, copies_;  // by expert

  // A search enters only the open ranks, and marks what it has seen with its own number.
  std::vector<char> open_;
  std::vector<int> rank_seen_, expert_seen_, queue_;
  std::vector<Step> reached_by_;
  int search_ = 0;
};

}  // namespace lplb::placement
