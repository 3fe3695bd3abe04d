// One step of Mehrotra's predictor-corrector method on the embedding. Written for any Team.
// See Andersen and Andersen, "The MOSEK interior point optimizer for linear programming" (2000).
// Read scaled_program.h first for the variables v, and point.h for the embedding, tau and kappa.
//
// The embedding is homogeneous, so a step is `growth` times the point itself, plus a direction that
// leaves tau alone. In those terms the Newton equations hold only residuals and products, which are
// small near the end, and no cost or bound, which may be large. To remove the share `eta` of the
// residuals, and to bring each product of a slack and its dual to a target:
//
//   [A -I] dv = (eta + growth) primal residual,
//   [A -I]^T dy + dz - damping (dv + growth v) = (eta + growth) dual residual,
//   dual * dslack + slack * ddual = target - (1 + 2 growth) slack * dual.
//
// dz is the change of the lower bound's dual less that of the upper one's. `damping` is a primal
// regularization. It is 0 unless a variable is far from all of its bounds.
// Eliminating dz leaves dv = weight ([A -I]^T dy - pull). With sums over a variable's bounds, a
// sign of 1 for a lower bound and -1 for an upper one, and no growth:
//
//   weight = 1 / (damping + sum dual / slack),
//   pull   = eta dual residual + sum sign (dual - target / slack).
//
// The first equation then becomes the normal equations for dy. They are linear in `growth`, so they
// are solved once without it and once for one unit of it. The embedding's last equation, that kappa
// equals the duality gap, is then one linear equation for the growth. With dv and dy as they are
// without growth, and with tau times kappa as one more product:
//
//   gap_per_growth * growth = sum of targets - (1 - eta) sum of products
//                             + (dual residual - damping v) . dv - primal residual . dy,
//   gap_per_growth = tau kappa + sum damping (v + w)^2 + sum dual / slack (slack + sign w)^2,
//
// where w is the dv of one unit of growth.
//
// Invariant: the slacks, their duals, tau and kappa stay above 0. So their changes are kept
// relative to their sizes, which is also what the ratio test needs.
#pragma once

#include "lplb/lp/state.h"

namespace lplb::lp {

template <class T, class Team, class Normal>
class Newton {
 public:
  LPLB_HOST_DEVICE Newton(const Team& team, Normal& normal, State<T>& state)
      : team_(team),
        normal_(normal),
        program_(state.program),
        point_(state.point),
        direction_(state.direction),
        weights_(state.weights),
        scratch_(state.scratch) {}

  // For a dual residual that has stalled: along a nearly flat edge, damping holds it up.
  LPLB_HOST_DEVICE void damp_less() {
    least_curvature_ = max(least_curvature_ / 4, +kLeastDamping);
  }

  // Factors the normal equations of the point. Returns how many pivots were dropped.
  LPLB_HOST_DEVICE int factor(T pivot_tolerance) {
    const T mu = point_.mu();
    // Towards a certificate, the weights below the cap fall with tau. The cap must follow, or their
    // spread would grow.
    const T towards_certificate = point_.kappa * reciprocal(point_.tau);
    const T least_curvature =
        least_curvature_ * min(max(towards_certificate, T(1)), +kMostExtraDamping);
    team_.each(program_.size, [&](int j) {
      Coordinate<T>& at = point_.at[j];
      T curvature = 0;
      at.each_side([&](auto side, int, T) { curvature += side.dual * reciprocal(side.slack); });
      const T per_size = reciprocal(fabs(at.value) + 1);
      const T least = max(kFreeCurvature * mu * per_size * per_size, least_curvature);
      const bool is_fixed = program_.variables[j].is_fixed();
      direction_.of[j].damping = is_fixed ? 0 : max(least - curvature, T(0));
      weights_[j] = is_fixed ? 0 : reciprocal(max(curvature, least));
    });
    return normal_.factor(weights_, pivot_tolerance);
  }

  // Whether steps have come across a feasible point that is well inside all bounds, and across
  // feasible duals that are well above 0. This is a by-product of the predictor, for
  // interior_point.h, and does not affect the steps.
  LPLB_HOST_DEVICE bool has_seen_interior() const {
    return has_primal_interior_ && has_dual_interior_;
  }

  // Towards the embedding's solution, after factor(). It aims at no less than `kept` times mu,
  // however far the residuals fall. Returns the step's length.
  LPLB_HOST_DEVICE T step(T kept, bool refines) {
    const T mu = point_.mu(), tau_kappa = point_.tau * point_.kappa;
    const T all_products = point_.products + tau_kappa;

    // The predictor aims at no residuals, and at products of 0.
    T gap_per_growth = 0, gap = 0;
    solve_predictor_and_growth(gap, gap_per_growth);
    gap_per_growth += tau_kappa;
    T growth = gap * reciprocal(gap_per_growth);
    T kappa_change = -1 - growth;
    add_growth(growth);
    const T predicted = step_length(growth, kappa_change, 1);

    // The corrector aims at products of sigma mu, and makes up for the predictor's second-order
    // terms. The further the predictor got, the less centring is needed.
    const T left = 1 - predicted, sigma = left * left * min(left, +kMostCentring);
    const T eta = 1 - sigma, centre = max(sigma, kept) * mu;
    const T tau_kappa_target = centre - tau_kappa * growth * kappa_change;
    // The predictor's relative changes of a slack and its dual add up to -1, so one gives both.
    gap = solve(eta, [&](T product, T dual_change) {
      return centre + product * dual_change * (1 + dual_change);
    });
    team_.sums(gap);
    growth = (gap + tau_kappa_target - sigma * all_products) * reciprocal(gap_per_growth);
    kappa_change = tau_kappa_target * reciprocal(tau_kappa) - 1 - growth;
    add_growth(growth);
    team_.each(program_.rows,
               [&](int i) { direction_.y[i] += growth * direction_.y_per_growth[i]; });
    if (refines) refine(eta + growth);

    // A small sigma shows that the end is near, and then a step may go closer to the boundary.
    const T margin = min(max(T(std::sqrt(sigma)), +kLeastMargin), +kUsualMargin);
    const T length = step_length(growth, kappa_change, 1 - margin);
    point_.kappa *= 1 + length * kappa_change;
    advance(length, growth);
    return length;
  }

  // Newton's step towards the point of the central path with these products, after factor(). Tau
  // stays as it is. Returns the step's length.
  LPLB_HOST_DEVICE T centre_on(T product, T eta) {
    solve(eta, [&](T, T) { return product; });
    refine(eta);
    const T length = step_length(0, 0, 1 - kCentringMargin);
    advance(length, 0);
    return length;
  }

 private:
  using Change = typename Direction<T>::Change;

  // Sigma is Mehrotra's cube, but at most this times the square, as in Andersen and Andersen.
  static constexpr T kMostCentring = 0.3;
  // The shares of the way to the boundary that a step leaves.
  static constexpr T kUsualMargin = 0.01, kLeastMargin = 0.001, kCentringMargin = 0.1;
  // A variable with no bound nearby has no curvature. It gets this share of a basic variable's.
  static constexpr T kFreeCurvature = 0.01;
  // The least curvature caps the weights. Unchecked, the largest would drown the small pivots of a
  // program that is nearly degenerate, and the primal residual would stall.
  static constexpr T kDamping = 2048 * kEpsilon<T>, kLeastDamping = kDamping / 64;
  static constexpr T kMostExtraDamping = 32;
  // A slack or a dual is well above 0 if it keeps this share of the iterate's.
  static constexpr T kWellInside = 0.05;

  // Both with an eta of 1, side by side. A unit of growth acts as a target of minus the product.
  // Gives what the predictor adds to the gap's equation, and that equation's factor of the growth.
  // The factor is written as a sum of squares, in which nothing cancels.
  LPLB_HOST_DEVICE void solve_predictor_and_growth(T& gap, T& gap_per_growth) {
    Pair<T>* const by_column = scratch_.template by_column<Pair<T>>();
    Pair<T>* const by_row = scratch_.template by_row<Pair<T>>();
    team_.each(program_.size, [&](int j) {
      Coordinate<T>& at = point_.at[j];
      Change& change = direction_.of[j];
      const T duals = at.sides[0].dual - at.sides[1].dual;
      change.value = -weights_[j] * (at.residual + duals);
      change.value_per_growth = change.value - weights_[j] * (duals + change.damping * at.value);
      change.of_side[0] = change.of_side[1] = 0;
      if (j < program_.columns) by_column[j] = {change.value, change.value_per_growth};
    });
    normal_.matrix().multiply(by_column, [&](int i, Pair<T> row) {
      const Change& logical = direction_.of[program_.columns + i];
      const T residual = point_.residual[i];
      by_row[i] = Pair<T>{residual + logical.value, residual + logical.value_per_growth} - row;
    });
    normal_.solve(by_row);
    team_.each(program_.rows, [&](int i) {
      gap -= point_.residual[i] * by_row[i].first;
      direction_.y_per_growth[i] = by_row[i].second;
    });
    T slacks_lost = 0, duals_lost = 0;
    normal_.matrix().template multiply_transposed<true>(by_row, [&](int j, Pair<T> column) {
      Coordinate<T>& at = point_.at[j];
      Change& change = direction_.of[j];
      change.value += weights_[j] * column.first;
      const T per_growth = change.value_per_growth += weights_[j] * column.second;
      gap += gap_of(at, change);
      gap_per_growth += change.damping * (at.value + per_growth) * (at.value + per_growth);
      // The predictor changes a product p by -p, and a unit of growth changes it by -2 p. So this
      // mix only removes the residuals. It keeps each product, so a dual falls by the share by
      // which its slack grows.
      const T to_feasible = 2 * change.value - per_growth;
      at.each_side([&](auto side, int, T sign) {
        slacks_lost += -sign * to_feasible > (1 - kWellInside) * side.slack;
        duals_lost += sign * to_feasible > (1 - kWellInside) * side.slack;
        const T moved = side.slack + sign * per_growth;
        gap_per_growth += side.dual * reciprocal(side.slack) * moved * moved;
      });
    });
    team_.sums(gap, gap_per_growth, slacks_lost, duals_lost);
    has_primal_interior_ |= slacks_lost == 0;
    has_dual_interior_ |= duals_lost == 0;
  }

  // The direction with no growth, for `target(a side's product, its dual's last relative change)`.
  // Returns this member's part of what it adds to the gap's equation.
  template <class Target>
  LPLB_HOST_DEVICE T solve(T eta, Target target) {
    T gap = 0;
    team_.each(program_.size, [&](int j) {
      Coordinate<T>& at = point_.at[j];
      Change& change = direction_.of[j];
      T pull = eta * at.residual;
      at.each_side([&](auto side, int k, T sign) {
        gap += change.of_side[k] = target(side.slack * side.dual, change.of_side[k]);
        pull += sign * (side.dual - change.of_side[k] * reciprocal(side.slack));
      });
      change.value = -weights_[j] * pull;
    });
    meet_rows(
        eta, [&](int j) { gap += gap_of(point_.at[j], direction_.of[j]); },
        [&](int i, T dy) {
          direction_.y[i] = dy;
          gap -= point_.residual[i] * dy;
        });
    return gap;
  }

  // One round of iterative refinement of the primal equations.
  LPLB_HOST_DEVICE void refine(T eta) {
    meet_rows(eta, [](int) {}, [&](int i, T dy) { direction_.y[i] += dy; });
  }

  // Adds to dv the least weighted change that makes [A -I] dv `eta` times the primal residual.
  template <class OnVariable, class OnRow>
  LPLB_HOST_DEVICE void meet_rows(T eta, OnVariable on_variable, OnRow on_row) {
    T *const by_column = scratch_.by_column(), *const by_row = scratch_.by_row();
    team_.each(program_.columns, [&](int j) { by_column[j] = direction_.of[j].value; });
    normal_.matrix().multiply(by_column, [&](int i, T row) {
      by_row[i] = eta * point_.residual[i] + direction_.of[program_.columns + i].value - row;
    });
    normal_.solve(by_row);
    team_.each(program_.rows, [&](int i) { on_row(i, by_row[i]); });
    normal_.matrix().template multiply_transposed<true>(by_row, [&](int j, T column) {
      direction_.of[j].value += weights_[j] * column;
      on_variable(j);
    });
  }

  LPLB_HOST_DEVICE static T gap_of(const Coordinate<T>& at, const Change& change) {
    return (at.residual - change.damping * at.value) * change.value;
  }

  LPLB_HOST_DEVICE void add_growth(T growth) {
    team_.each(program_.size, [&](int j) {
      direction_.of[j].value += growth * direction_.of[j].value_per_growth;
    });
  }

  // The ratio test: `share` of the way to the boundary, and at most 1. Tau's relative change is the
  // growth. Also turns the sides' targets into their duals' relative changes.
  LPLB_HOST_DEVICE T step_length(T growth, T kappa_change, T share) {
    T fastest_fall = max(max(-growth, -kappa_change), T(0));
    team_.each(program_.size, [&](int j) {
      Change& change = direction_.of[j];
      point_.at[j].each_side([&](auto side, int k, T sign) {
        const T per_slack = reciprocal(side.slack);
        const T of_slack = growth + sign * change.value * per_slack;
        const T of_dual = change.of_side[k] * per_slack * reciprocal(side.dual) - 1 - of_slack;
        change.of_side[k] = of_dual;
        fastest_fall = max(fastest_fall, max(-of_slack, -of_dual));
      });
    });
    team_.maxima(fastest_fall);
    return fastest_fall > share ? share * reciprocal(fastest_fall) : 1;
  }

  LPLB_HOST_DEVICE void advance(T length, T growth) {
    const T scale = 1 + length * growth, tau = point_.tau *= scale;
    team_.each(program_.size, [&](int j) {
      Coordinate<T> at = point_.at[j];
      const T change = length * direction_.of[j].value;
      at.value = at.value * scale + change;
      at.each_side([&](auto& side, int k, T sign) {
        side.slack = side.slack * scale + sign * change;
        side.dual *= 1 + length * direction_.of[j].of_side[k];
      });
      at.reconcile(program_.variables[j], tau);
      point_.at[j] = at;
    });
    team_.each(program_.rows,
               [&](int i) { point_.y[i] = point_.y[i] * scale + length * direction_.y[i]; });
  }

  const Team& team_;
  Normal& normal_;
  const ScaledProgram<T>& program_;
  Point<T>& point_;
  const Direction<T>& direction_;
  T* const weights_;
  const Scratch<T>& scratch_;
  T least_curvature_ = kDamping;
  bool has_primal_interior_ = false, has_dual_interior_ = false;
};

}  // namespace lplb::lp
