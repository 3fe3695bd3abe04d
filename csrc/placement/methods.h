// Ways to place the experts of one node on its ranks. Each returns the expert in each slot.
#pragma once

#include <vector>

namespace lplb::placement {

struct Node {
  std::vector<double> weights;  // of its experts
  int ranks, slots;
};

// EPLB's method: copies for the hottest experts, then each copy on the lightest rank.
std::vector<int> place_greedily(const Node& node);

// Gives the slot of each second copy on a rank to an expert that the rank lacks. The least possible
// peak cannot rise, since every rank still holds all that it held.
void replace_twins(const Node& node, std::vector<int>& phy2log);

// Deals the copies so that load can flow between any two ranks by a short way. `scatter` also keeps
// neighbouring experts apart: a router picks groups first, so a group's loads rise and fall
// together.
std::vector<int> place_linked(const Node& node, bool scatter);

}  // namespace lplb::placement
