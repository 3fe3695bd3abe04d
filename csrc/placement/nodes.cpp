#include "placement/nodes.h"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "placement/packing.h"

namespace lplb::placement {
namespace {

// Each copy goes from the heaviest node to the lightest one with a spare slot. Once the nodes are
// even, the copies go both ways, and so leave room for the load to drift.
void add_guests(std::vector<Node>& nodes, std::span<const double> weights, int guests) {
  const int own = nodes[0].own_experts, spare = nodes[0].slots - own;
  const int most_experts = own + spare - spare / 4;  // the other copies link the node's own ranks
  std::vector<std::vector<Node*>> hosts(weights.size());
  const auto share = [&](int expert) { return weights[expert] / (1 + hosts[expert].size()); };
  const auto load = [&](const Node* node) {
    return std::transform_reduce(node->experts.begin(), node->experts.end(), 0.0, std::plus(),
                                 share);
  };
  std::vector<Node*> by_load;
  for (Node& node : nodes) by_load.push_back(&node);
  const auto add_guest = [&] {
    for (Node* host : by_load) {
      if (std::ssize(host->experts) == most_experts) continue;
      for (const Node* home : by_load | std::views::reverse) {
        const auto is_new = [&](int expert) { return !std::ranges::count(hosts[expert], host); };
        auto candidates = std::span(home->experts).first(own) | std::views::filter(is_new);
        if (home == host || candidates.empty()) continue;
        const int expert = std::ranges::max(candidates, {}, share);
        hosts[expert].push_back(host), host->experts.push_back(expert);
        return true;
      }
    }
    return false;
  };
  for (; guests > 0; --guests) {
    std::vector<double> loads(nodes.size());
    for (const Node* node : by_load) loads[node - nodes.data()] = load(node);
    std::ranges::stable_sort(by_load, {}, [&](Node* node) { return loads[node - nodes.data()]; });
    if (!add_guest()) break;
  }
  for (Node& node : nodes)
    for (const int expert : node.experts)
      node.weights.push_back(share(expert)), node.is_shared.push_back(!hosts[expert].empty());
}

}  // namespace

std::vector<Node> deal_to_nodes(std::span<const double> weights, const Cluster& cluster) {
  const int size = weights.size() / cluster.groups;
  std::vector<Item> groups;
  for (int group = 0; group < cluster.groups; ++group)
    groups.push_back({group, std::reduce(&weights[group * size], &weights[group * size] + size)});
  Packing packing(cluster.nodes, cluster.groups / cluster.nodes);
  packing.fill(groups);

  const Node empty{cluster.ranks / cluster.nodes, cluster.slots / cluster.nodes,
                   int(weights.size() / cluster.nodes)};
  std::vector<Node> nodes(cluster.nodes, empty);
  for (int index = 0; index < cluster.nodes; ++index)
    for (const Item group : packing.items(index))
      for (int expert = group.id * size; expert < (group.id + 1) * size; ++expert)
        nodes[index].experts.push_back(expert);
  add_guests(nodes, weights, cluster.max_crossing);
  return nodes;
}

}  // namespace lplb::placement
