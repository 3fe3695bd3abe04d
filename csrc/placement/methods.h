// Ways to place the experts of one node on its ranks. Each returns, for each slot, an index into
// the node's experts.
#pragma once

#include <vector>

namespace lplb::placement {

struct Node {
  int ranks, slots, own_experts;
  std::vector<int> experts;     // its own, and then other nodes' guests, which get one slot each
  std::vector<double> weights;  // of those, the part that is expected here
  std::vector<bool> is_shared;  // with another node
};

// EPLB's method: copies for the hottest experts, then each copy on the lightest rank. Without
// `keep_twins`, each second copy on a rank gives its slot to an expert that the rank lacks.
std::vector<int> place_greedily(const Node& node, bool keep_twins);

// Deals the copies so that load can flow between any two ranks by a short way. `scatter` also keeps
// neighbouring experts apart: a router picks groups first, so a group's loads rise and fall
// together.
std::vector<int> place_linked(const Node& node, bool scatter);

}  // namespace lplb::placement
