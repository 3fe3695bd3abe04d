#include "placement/levels.h"

#include <algorithm>
#include <numeric>

namespace lplb::placement {
namespace {

std::vector<int> all_of(size_t count) {
  std::vector<int> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}

}  // namespace

Levels::Levels(std::span<const double> weights, const std::vector<int>& phy2log, int ranks)
    : per_rank_(phy2log.size() / ranks),
      held_(phy2log.size()),
      next_(phy2log.size()),
      ranks_of_(all_of(phy2log.size())),
      shares_(phy2log.size()),
      loads_(ranks),
      first_(weights.size(), kEmpty),
      copies_(weights.size()),
      open_(ranks),
      rank_seen_(ranks),
      expert_seen_(weights.size()),
      reached_by_(ranks) {
  for (int& rank : ranks_of_) rank /= per_rank_;
  for (int slot = 0; const int expert : phy2log)
    link(slot++, expert, expert == kEmpty || copies_[expert] ? 0 : weights[expert]);
}

void Levels::link(int slot, int expert, double share) {
  held_[slot] = expert, shares_[slot] = share, loads_[rank_of(slot)] += share;
  if (expert == kEmpty) return;
  next_[slot] = first_[expert], first_[expert] = slot;
  ++copies_[expert];
}

void Levels::unlink(int slot) {
  const int expert = held_[slot];
  if (expert == kEmpty) return;
  int* pointer = &first_[expert];
  while (*pointer != slot) pointer = &next_[*pointer];
  *pointer = next_[slot];
  --copies_[expert], loads_[rank_of(slot)] -= shares_[slot];
}

void Levels::copy(int from, int to) {
  unlink(to);
  if (held_[to] != kEmpty) {
    const int heir = first_[held_[to]];
    shares_[heir] += shares_[to], loads_[rank_of(heir)] += shares_[to];
  }
  link(to, held_[from], 0);
}

void Levels::swap(int first, int second) {
  const int expert = held_[first];
  const double share = shares_[first];
  unlink(first), unlink(second);
  link(first, held_[second], shares_[second]), link(second, expert, share);
}

void Levels::level() {
  std::vector<int> ranks = all_of(loads_.size());
  level(ranks);
}

double Levels::excess_over(double goal) {
  std::vector<int> ranks = all_of(loads_.size());
  const std::span stuck = std::span(ranks).first(drain(ranks, goal));
  level(stuck);
  double sum = 0;
  for (const int rank : stuck) sum += (loads_[rank] - goal) * (loads_[rank] - goal);
  return sum;
}

void Levels::level(std::span<int> ranks) {
  if (ranks.size() < 2) return;
  double total = 0;
  for (const int rank : ranks) total += loads_[rank];
  const size_t stuck = drain(ranks, total / ranks.size());
  if (stuck == 0 || stuck == ranks.size()) return;
  level(ranks.first(stuck)), level(ranks.subspan(stuck));
}

// Moves the ranks that are stuck at or above `height` to the front, and counts them.
size_t Levels::drain(std::span<int> ranks, double height) {
  for (const int rank : ranks) open_[rank] = true;
  for (const int rank : ranks)
    while (open_[rank] && loads_[rank] > height + kNoLoad)
      if (!spill(rank, height))
        for (const int reached : queue_) open_[reached] = false;
  const auto drained = std::ranges::partition(ranks, [&](int rank) { return !open_[rank]; });
  for (const int rank : drained) open_[rank] = false;
  return ranks.size() - drained.size();
}

// One breadth-first search, which fills each rank with room as it comes by. False if there is none.
bool Levels::spill(int source, double height) {
  bool found = false;
  queue_.assign(1, source), rank_seen_[source] = ++search_;
  for (size_t at = 0; at < queue_.size() && loads_[source] > height + kNoLoad; ++at)
    for (int from = queue_[at] * per_rank_, end = from + per_rank_; from < end; ++from) {
      const int expert = held_[from];
      if (shares_[from] < kNoLoad || copies_[expert] == 1 || expert_seen_[expert] == search_)
        continue;
      expert_seen_[expert] = search_;
      each_slot_of(expert, [&](int to) {
        const int rank = rank_of(to);
        if (!open_[rank] || rank_seen_[rank] == search_) return;
        rank_seen_[rank] = search_, reached_by_[rank] = {from, to};
        queue_.push_back(rank);
        if (loads_[rank] < height - kNoLoad) found = true, push(source, rank, height);
      });
    }
  return found;
}

void Levels::push(int source, int sink, double height) {
  const auto each_step = [&](auto visit) {
    for (int rank = sink; rank != source; rank = rank_of(reached_by_[rank].from))
      visit(reached_by_[rank]);
  };
  double amount = std::min(loads_[source] - height, height - loads_[sink]);
  each_step([&](Step step) { amount = std::min(amount, shares_[step.from]); });
  if (amount <= 0) return;
  each_step([&](Step step) { shares_[step.from] -= amount, shares_[step.to] += amount; });
  loads_[source] -= amount, loads_[sink] += amount;
}

}  // namespace lplb::placement
