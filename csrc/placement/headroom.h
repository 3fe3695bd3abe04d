// Spends a few moves on a placement's room for the next change of the load.
//
// A greedy search on the model of risk.h. Each step gives a spare slot to another expert, or swaps
// two experts that have one copy each: whichever lowers the risk most for each slot that it moves.
// Invariant: an expert stays in the nodes in which it was. Empty slots stay empty, and no change
// adds a second copy to a rank.
#pragma once

#include <span>
#include <vector>

namespace lplb::placement {

struct Headroom {
  std::span<const double> forecast;  // of each expert's load, with a mean of 1
  int ranks, nodes, max_moves;

  std::vector<int> run(const std::vector<int>& previous) const;
};

}  // namespace lplb::placement
