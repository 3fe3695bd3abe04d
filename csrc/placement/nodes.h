// Deals a layer's groups of experts to the nodes, and lets some spare copies cross between those.
#pragma once

#include <span>
#include <vector>

#include "placement/methods.h"

namespace lplb::placement {

struct Cluster {
  int slots, groups, nodes, ranks, max_crossing;
};

std::vector<Node> deal_to_nodes(std::span<const double> weights, const Cluster& cluster);

}  // namespace lplb::placement
