// One step of Mehrotra's predictor-corrector method on the embedding. Written for any Team.
//
// The embedding is homogeneous, so a step is `growth` times the point itself, plus a direction that
// leaves tau alone. In those terms the equations hold only residuals and products, which are small
// near the end, and no cost or bound, which may be large:
//
//   [A -I] dv = (eta + growth) primal residual,
//   [A -I]^T dy + dz = (eta + growth) dual residual,
//   dual * dslack + slack * ddual = target - (1 + 2 growth) slack * dual.
//
// They are solved for growth = 0 and for one unit of it, and the gap's equation then sets it.
#pragma once

#include "lplb/lp/point.h"

namespace lplb::lp {

template <class T>
struct Direction {
  struct Change {
    T value, per_growth;
    T damping;     // added to the variable's curvature
    T targets[2];  // for its products; at the end of a round, the duals' relative changes
  };

  // The normal equations read the last two often, so those stay in shared memory.
  LPLB_HOST_DEVICE Direction(Arena& shared, Arena& large, int rows, int columns)
      : of(large.take<Change>(rows + columns)),
        weights(large.take<T>(rows + columns)),
        y(large.take<T>(rows)),
        y_per_growth(large.take<T>(rows)),
        by_column(shared.take<T>(columns)),
        by_row(shared.take<T>(round_up(rows, 4))) {}

  Change* const of;
  T *const weights, *const y, *const y_per_growth;
  T *const by_column, *const by_row;  // scratch
};

template <class T, class Team, class Normal>
class Newton {
 public:
  LPLB_HOST_DEVICE Newton(const Team& team, Normal& normal, const ScaledProgram<T>& program,
                          Point<T>& point, const Direction<T>& direction)
      : team_(team), normal_(normal), p_(program), point_(point), d_(direction) {}

  // For a dual residual that has stalled: along a nearly flat edge, damping holds it up.
  LPLB_HOST_DEVICE void damp_less() { damping_ = max(damping_ / 4, kDamping / 64); }

  // Whether a pivot was dropped.
  LPLB_HOST_DEVICE bool factor(T pivot_tolerance) {
    const T mu = point_.mu();
    // Towards a certificate the other weights fall with tau, and the cap must follow.
    const T damping = damping_ * min(max(point_.kappa * reciprocal(point_.tau), T(1)), T(32));
    team_.each(p_.size, [&](int j) {
      Coordinate<T>& at = point_.at[j];
      T curvature = 0;
      at.each_side([&](auto side, int, T) { curvature += side.dual * reciprocal(side.slack); });
      // A variable with no bound nearby gets 1 / kFreedom times the weight of one in the basis.
      const T per_size = reciprocal(fabs(at.value) + 1);
      const T floor = max(kFreedom * mu * per_size * per_size, damping);
      const bool is_fixed = p_.variables[j].is_fixed();
      d_.of[j].damping = is_fixed ? 0 : max(floor - curvature, T(0));
      d_.weights[j] = is_fixed ? 0 : reciprocal(max(curvature, floor));
    });
    return normal_.factor(d_.weights, pivot_tolerance);
  }

  // Towards the embedding's solution, after factor(). Returns the step's length.
  LPLB_HOST_DEVICE T step(bool refines) {
    const T last = point_.tau * point_.kappa, sum = point_.products + last, mu = point_.mu();
    T own_slope = 0, eta = 1, centre = 0, last_target = 0, growth = 0, kappa_change = 0, length = 0;
    // The first round is that for a unit of growth. The predictor then aims at products of 0. The
    // corrector aims at `centre`, and makes up for the predictor's second-order terms.
    LPLB_ROLLED
    for (int round = 0; round < 3; ++round) {
      T gain = 0;
      solve(eta, gain, [&](Coordinate<T>& at, Change& change) {
        T pull = round ? 0 : change.damping * at.value;
        at.each_side([&](auto side, int k, T sign) {
          const T product = side.slack * side.dual, dual_change = change.targets[k];
          const T target = round == 2   ? centre + product * dual_change * (1 + dual_change)
                           : round == 1 ? 0
                                        : -product;
          change.targets[k] = target, gain += target;
          pull += sign * (side.dual - target * reciprocal(side.slack));
        });
        return pull;
      });
      if (round == 0) {
        own_slope = keep_as_per_growth();
        continue;
      }
      T slope = own_slope;
      team_.sums(gain, slope);
      growth = (gain + last_target - (1 - eta) * sum) * reciprocal(slope + last);
      kappa_change = last_target * reciprocal(last) - 1 - growth;
      team_.each(p_.size, [&](int j) { d_.of[j].value += growth * d_.of[j].per_growth; });
      if (round == 2) {
        team_.each(p_.rows, [&](int i) { d_.y[i] += growth * d_.y_per_growth[i]; });
        if (refines) refine(eta + growth);
      }
      length = longest(growth, max(-growth, -kappa_change), round == 2 ? reach(1 - eta) : 1);
      eta = 1 - (1 - length) * (1 - length) * min(1 - length, +kMostCentring);
      centre = (1 - eta) * mu, last_target = centre - last * growth * kappa_change;
    }
    point_.kappa *= 1 + length * kappa_change;
    return advance(length, growth);
  }

  // Towards the point of the central path with these products, after factor(). Tau stays.
  LPLB_HOST_DEVICE T centre_on(T product, T eta) {
    T unused = 0;
    solve(eta, unused, [&](Coordinate<T>& at, Change& change) {
      T pull = 0;
      at.each_side([&](auto side, int k, T sign) {
        change.targets[k] = product, pull += sign * (side.dual - product * reciprocal(side.slack));
      });
      return pull;
    });
    refine(eta);
    return advance(longest(0, 0, T(0.9)), 0);
  }

 private:
  using Change = typename Direction<T>::Change;
  static constexpr T kMostCentring = 0.3, kFreedom = 0.01;
  // Caps the weights. Unchecked, the largest ones would drown the small pivots of a program that is
  // nearly degenerate, and the primal residual would stall.
  static constexpr T kDamping = 2048 * kEpsilon<T>;

  // Of the way to the boundary. A predictor that got far shows that the end is near.
  LPLB_HOST_DEVICE static T reach(T sigma) {
    return 1 - min(max(T(std::sqrt(sigma)), T(0.001)), T(0.01));
  }

  // The direction for `eta` times the residuals and no growth. `pull(coordinate, change)` is what
  // the products add to a dual residual. Adds this member's part of the gap's change to `gain`.
  template <class Pull>
  LPLB_HOST_DEVICE void solve(T eta, T& gain, Pull pull) {
    team_.each(p_.size, [&](int j) {
      Coordinate<T>& at = point_.at[j];
      const T forced = -d_.weights[j] * (eta * at.residual + pull(at, d_.of[j]));
      d_.of[j].value = forced;
      if (j < p_.columns) d_.by_column[j] = forced;
    });
    const auto note = [&](int j, T change) {
      gain += (point_.at[j].residual - d_.of[j].damping * point_.at[j].value) * change;
    };
    meet_rows(eta, note, [&](int i, T dy) { d_.y[i] = dy, gain -= point_.residual[i] * dy; });
  }

  // Makes up for what rounding left of the primal equations.
  LPLB_HOST_DEVICE void refine(T eta) {
    team_.each(p_.columns, [&](int j) { d_.by_column[j] = d_.of[j].value; });
    meet_rows(eta, [](int, T) {}, [&](int i, T dy) { d_.y[i] += dy; });
  }

  // Adds the least weighted change for which [A -I] dv is `eta` times the primal residual.
  // `by_column` holds the columns' part of dv.
  template <class OnVariable, class OnRow>
  LPLB_HOST_DEVICE void meet_rows(T eta, OnVariable on_variable, OnRow on_row) {
    normal_.multiply(d_.by_column, [&](int i, T sum) {
      d_.by_row[i] = eta * point_.residual[i] + d_.of[p_.columns + i].value - sum;
    });
    normal_.solve(d_.by_row);
    const auto add = [&](int j, T product) {
      on_variable(j, d_.of[j].value += d_.weights[j] * product);
    };
    team_.each(p_.size, [&](int j) {
      const int i = j - p_.columns;
      if (i >= 0) add(j, -d_.by_row[i]), on_row(i, d_.by_row[i]);
    });
    normal_.multiply_transposed(d_.by_row, add);
  }

  // Returns this member's part of what the gap's equation has for a unit of growth, as squares.
  LPLB_HOST_DEVICE T keep_as_per_growth() {
    T slope = 0;
    team_.each(p_.size, [&](int j) {
      Coordinate<T>& at = point_.at[j];
      const T change = d_.of[j].per_growth = d_.of[j].value;
      slope += d_.of[j].damping * (at.value + change) * (at.value + change);
      at.each_side([&](auto side, int, T sign) {
        const T moved = side.slack + sign * change;
        slope += side.dual * reciprocal(side.slack) * moved * moved;
      });
    });
    team_.each(p_.rows, [&](int i) { d_.y_per_growth[i] = d_.y[i]; });
    return slope;
  }

  // Also turns the targets into the duals' relative changes.
  LPLB_HOST_DEVICE T longest(T growth, T shrinkage, T reach) {
    shrinkage = max(shrinkage, T(0));
    team_.each(p_.size, [&](int j) {
      Change& change = d_.of[j];
      point_.at[j].each_side([&](auto side, int k, T sign) {
        const T per_slack = reciprocal(side.slack);
        const T of_slack = growth + sign * change.value * per_slack;
        change.targets[k] = change.targets[k] * per_slack * reciprocal(side.dual) - 1 - of_slack;
        shrinkage = max(shrinkage, max(-of_slack, -change.targets[k]));
      });
    });
    team_.maxima(shrinkage);
    return shrinkage > reach ? reach * reciprocal(shrinkage) : 1;
  }

  LPLB_HOST_DEVICE T advance(T length, T growth) {
    const T scale = 1 + length * growth, tau = point_.tau *= scale;
    team_.each(p_.size, [&](int j) {
      Coordinate<T> at = point_.at[j];
      const T change = length * d_.of[j].value;
      at.value = at.value * scale + change;
      at.each_side([&](auto& side, int k, T sign) {
        side = {side.slack * scale + sign * change, side.dual * (1 + length * d_.of[j].targets[k])};
      });
      at.reconcile(p_.variables[j], tau);
      point_.at[j] = at;
    });
    team_.each(p_.rows, [&](int i) { point_.y[i] = point_.y[i] * scale + length * d_.y[i]; });
    return length;
  }

  const Team& team_;
  Normal& normal_;
  const ScaledProgram<T>& p_;
  Point<T>& point_;
  const Direction<T>& d_;
  T damping_ = kDamping;
};

}  // namespace lplb::lp
