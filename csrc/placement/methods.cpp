#include "placement/methods.h"

#include <algorithm>
#include <limits>
#include <queue>
#include <ranges>
#include <tuple>

#include "placement/packing.h"

namespace lplb::placement {
namespace {

// No expert gets more than `most` copies while another has fewer.
std::vector<int> count_copies(const Node& node, int most) {
  std::vector<int> copies(node.weights.size(), 1);
  const auto claim = [&](int expert) {
    const int count = copies[expert];
    const double need = count < most ? node.weights[expert] / count : -1;
    return std::tuple(need, -count, -expert);
  };
  std::priority_queue<decltype(claim(0))> claims;
  for (int expert = 0; expert < node.own_experts; ++expert) claims.push(claim(expert));
  for (int spare = node.slots - copies.size(); spare--;) {
    const int expert = -std::get<2>(claims.top());
    claims.pop();
    ++copies[expert];
    claims.push(claim(expert));
  }
  return copies;
}

std::vector<int> slots_of(const Packing& packing, int ranks) {
  std::vector<int> phy2log;
  for (int rank = 0; rank < ranks; ++rank)
    for (const Item item : packing.items(rank)) phy2log.push_back(item.id);
  return phy2log;
}

// Ranks are neighbours if they hold the same expert.
class Links {
 public:
  explicit Links(const Node& node) : holders_(node.weights.size()), held_(node.ranks) {}

  void add(int expert, int rank) {
    holders_[expert].push_back(rank);
    held_[rank].push_back(expert);
  }

  // From the nearest holder of `source` to each rank.
  std::vector<int> distances(int source) const {
    std::vector<int> distance(held_.size(), kUnreached);
    std::vector<bool> queued(holders_.size());
    std::vector<std::pair<int, int>> queue{{source, 0}};
    for (size_t at = 0, reached = 0; at < queue.size() && reached < held_.size(); ++at) {
      const auto [expert, steps] = queue[at];
      for (const int rank : holders_[expert]) {
        if (distance[rank] != kUnreached) continue;
        distance[rank] = steps, ++reached;
        for (const int next : held_[rank])
          if (!queued[next]) queued[next] = true, queue.emplace_back(next, steps + 1);
      }
    }
    return distance;
  }

 private:
  static constexpr int kUnreached = std::numeric_limits<int>::max();

  std::vector<std::vector<int>> holders_, held_;
};

// The least possible peak cannot rise, since every rank still holds all that it held.
void replace_twins(const Node& node, std::vector<int>& phy2log) {
  const int experts = node.weights.size(), per_rank = node.slots / node.ranks;
  std::vector<int> copies(experts);
  for (const int expert : phy2log) ++copies[expert];
  for (int first = 0; first < node.slots; first += per_rank) {
    std::vector<int> twins;
    std::vector<bool> held(experts);
    for (int slot = first; slot < first + per_rank; ++slot) {
      if (held[phy2log[slot]]) twins.push_back(slot);
      held[phy2log[slot]] = true;
    }
    for (const int slot : twins) {
      const int expert = std::ranges::max(
          std::views::iota(0, node.own_experts), {},
          [&](int other) { return std::pair(!held[other], node.weights[other] / copies[other]); });
      --copies[phy2log[slot]], ++copies[expert];
      phy2log[slot] = expert, held[expert] = true;
    }
  }
}

}  // namespace

std::vector<int> place_greedily(const Node& node, bool keep_twins) {
  const std::vector<int> copies = count_copies(node, node.slots);
  std::vector<Item> items;
  for (int expert = 0; expert < std::ssize(copies); ++expert)
    items.insert(items.end(), copies[expert], {expert, node.weights[expert] / copies[expert]});
  Packing packing(node.ranks, node.slots / node.ranks);
  packing.fill(items);
  std::vector<int> phy2log = slots_of(packing, node.ranks);
  if (!keep_twins) replace_twins(node, phy2log);
  return phy2log;
}

std::vector<int> place_linked(const Node& node, bool scatter) {
  const std::vector<int> copies = count_copies(node, node.ranks);
  std::vector<Item> splits, singles;
  for (int expert = 0; expert < std::ssize(copies); ++expert)
    (copies[expert] > 1 || node.is_shared[expert] ? splits : singles)
        .push_back({expert, node.weights[expert] / copies[expert]});
  sort_by_weight(splits);

  Packing packing(node.ranks, node.slots / node.ranks);
  Links links(node);
  for (const Item split : splits) {
    std::vector<int> held(node.ranks);
    for (int copy = 0; copy < copies[split.id]; ++copy) {
      const std::vector<int> distance = links.distances(split.id);
      // The second key keeps the ranks within one copy of each other, so none runs out of slots.
      const int rank = std::ranges::min(std::views::iota(0, node.ranks), {}, [&](int other) {
        return std::tuple(held[other], packing.items(other).size(), -distance[other],
                          packing.load(other));
      });
      packing.pin(split, rank);
      links.add(split.id, rank);
      ++held[rank];
    }
  }
  if (scatter)
    packing.fill_in_bands(singles);
  else
    packing.fill(singles);
  packing.even_out();
  return slots_of(packing, node.ranks);
}

}  // namespace lplb::placement
