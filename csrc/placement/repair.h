// Fits a placement to a new load with few moves.
//
// A local search. Each step tries a few changes that relieve the busiest ranks, and makes the one
// that lowers the squared load above the goal most for each move. Of all placements on the way, the
// one with the least peak plus the price of its moves is the result.
// Invariant: every expert has a slot, and no change adds a second copy to a rank.
#pragma once

#include <span>
#include <vector>

namespace lplb::placement {

struct Repair {
  std::span<const double> weights;
  std::vector<int> previous;  // moves are counted from this
  std::vector<int> homes;     // the node in which each expert keeps a copy
  int ranks, nodes, max_crossing, max_moves;
  double goal, move_price;  // as imbalances

  // Only a `start` that is past `max_moves` gives a result that is.
  std::vector<int> run(const std::vector<int>& start) const;

  // Reorders each rank's slots, so that an expert that stays there keeps its slot.
  std::vector<int> seated(std::vector<int> phy2log) const;
};

}  // namespace lplb::placement
