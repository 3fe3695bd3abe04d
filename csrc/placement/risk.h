// A smooth model of the imbalance that a placement will have on the next load.
//
// The exact imbalance on one load is 1 for many placements, and says nothing of their room. So take
// the ranks' loads b under an even split, and let an expert's copies pass load to each other at a
// price: the square of the amount, over the expert's weight. The least sum of those prices and of
// the squared loads is b' G b, where G = (I + L)^-1 and L is the weighted Laplacian of the graph of
// shared experts. The "risk" is its expected value when each weight varies around a forecast.
//
// A copy more or less changes L by a multiple of u u', where u is 1 at the copy's rank, less the
// even split over the expert's other holders. So G follows by the Sherman-Morrison formula.
// Invariant: G is that of the present holders. The prices and the value are those of the last
// survey().
#pragma once

#include <span>
#include <vector>

namespace lplb::placement {

class Risk {
 public:
  // `forecast` has a mean of 1.
  Risk(std::span<const double> forecast, const std::vector<int>& phy2log, int ranks);

  // The changes. An expert must keep a copy, and only experts with one copy each are swapped.
  void add_copy(int expert, int rank);
  void remove_copy(int expert, int rank);
  void swap(int first, int second) { std::swap(holders_[first], holders_[second]); }
  void survey();

  // By how much a change would lower the value.
  double gain_of_copy(int expert, int rank) const;
  double gain_of_swap(int first, int second) const;

  double value() const { return value_; }
  // Half the rate at which the value rises with a rank's load.
  double price(int rank) const { return prices_[rank]; }
  const std::vector<int>& holders(int expert) const { return holders_[expert]; }

 private:
  using Vector = std::vector<double>;

  // What a copy more (sign 1) or less (sign -1) does to G.
  struct Update {
    Vector response;    // G u
    double resistance;  // u' G u
    double factor;      // G falls by this times (G u)(G u)'
  };

  Update update_for(int expert, int rank, int sign) const;
  void apply(const Update& update);
  double variance(int expert) const;
  double mean_over_holders(int expert, const Vector& by_rank) const;

  std::span<const double> forecast_;
  std::vector<std::vector<int>> holders_;  // the ranks, for each expert
  std::vector<Vector> inverse_;            // G
  Vector prices_;                          // G b, for the forecast
  double value_;
};

}  // namespace lplb::placement
