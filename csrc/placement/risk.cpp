#include "placement/risk.h"

#include <algorithm>
#include <numeric>

#include "placement/levels.h"

namespace lplb::placement {
namespace {

// Both were chosen on generated drifts. Half or twice either changes little.
constexpr double kDrift = 0.2;      // the standard deviation of a weight, over its forecast
constexpr double kConductance = 2;  // an expert's weight in L, over its forecast

double square(double value) { return value * value; }

double dot(const std::vector<double>& a, const std::vector<double>& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

}  // namespace

Risk::Risk(std::span<const double> forecast, const std::vector<int>& phy2log, int ranks)
    : forecast_(forecast), holders_(forecast.size()), inverse_(ranks, Vector(ranks)) {
  for (int rank = 0; rank < ranks; ++rank) inverse_[rank][rank] = 1;
  const int per_rank = phy2log.size() / ranks;
  for (int slot = 0; slot < std::ssize(phy2log); ++slot)
    if (phy2log[slot] != kEmpty) add_copy(phy2log[slot], slot / per_rank);
  survey();
}

void Risk::add_copy(int expert, int rank) {
  if (!holders_[expert].empty()) apply(update_for(expert, rank, 1));
  holders_[expert].push_back(rank);
}

void Risk::remove_copy(int expert, int rank) {
  holders_[expert].erase(std::ranges::find(holders_[expert], rank));
  apply(update_for(expert, rank, -1));
}

// The value is b' G b for the forecast, plus each expert's variance times a' G a, where a is its
// even split.
void Risk::survey() {
  Vector loads(inverse_.size());
  value_ = 0;
  for (int expert = 0; expert < std::ssize(holders_); ++expert)
    for (const int rank : holders_[expert]) {
      const double part = 1.0 / holders_[expert].size();
      loads[rank] += part * forecast_[expert];
      value_ += part * variance(expert) * mean_over_holders(expert, inverse_[rank]);
    }
  prices_.clear();
  for (const Vector& row : inverse_) prices_.push_back(dot(row, loads));
  value_ += dot(prices_, loads);
}

double Risk::gain_of_copy(int expert, int rank) const {
  const auto [response, resistance, factor] = update_for(expert, rank, 1);
  // First the expert's even split moves along u, with G as it is.
  const double part = 1.0 / (holders_[expert].size() + 1), moved = part * forecast_[expert];
  const double own_before = mean_over_holders(expert, response);
  const double own_after = own_before + part * resistance;
  const double step_before = prices_[rank] - mean_over_holders(expert, prices_);
  const double step_after = step_before + moved * resistance;
  const double rise =
      moved * (step_before + step_after) + variance(expert) * part * (own_before + own_after);
  // Then G falls, and the value by `factor` times the expected square of b' G u.
  double expected_square =
      square(step_after) + variance(expert) * (square(own_after) - square(own_before));
  for (int other = 0; other < std::ssize(holders_); ++other)
    expected_square += variance(other) * square(mean_over_holders(other, response));
  return factor * expected_square - rise;
}

double Risk::gain_of_swap(int first, int second) const {
  const int from = holders_[first][0], to = holders_[second][0];
  const double moved = forecast_[first] - forecast_[second];
  const double at_from = inverse_[from][from], at_to = inverse_[to][to];
  return 2 * moved * (prices_[from] - prices_[to]) -
         square(moved) * (at_from + at_to - 2 * inverse_[from][to]) +
         (variance(first) - variance(second)) * (at_from - at_to);
}

Risk::Update Risk::update_for(int expert, int rank, int sign) const {
  const double others = holders_[expert].size();
  Vector response = inverse_[rank];
  for (const int holder : holders_[expert])
    for (size_t i = 0; i < response.size(); ++i) response[i] -= inverse_[holder][i] / others;
  const double resistance = response[rank] - mean_over_holders(expert, response);
  const double weight = sign * kConductance * forecast_[expert] * others / (others + 1);
  return {response, resistance, weight / (1 + weight * resistance)};
}

void Risk::apply(const Update& update) {
  const Vector& response = update.response;
  for (size_t i = 0; i < response.size(); ++i) {
    const double scale = update.factor * response[i];
    for (size_t j = 0; j < response.size(); ++j) inverse_[i][j] -= scale * response[j];
  }
}

double Risk::variance(int expert) const { return square(kDrift * forecast_[expert]); }

double Risk::mean_over_holders(int expert, const Vector& by_rank) const {
  double sum = 0;
  for (const int rank : holders_[expert]) sum += by_rank[rank];
  return holders_[expert].size() > 1 ? sum / holders_[expert].size() : sum;
}

}  // namespace lplb::placement
