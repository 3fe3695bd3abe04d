// An iterate of the homogeneous self-dual embedding, and how near it is to a solution. Any Team.
//
//   [A -I] v = 0,   [A -I]^T y + z_lower - z_upper = c tau,   dual objective - c.v = kappa,
//
// with each bound's slack (v - lower tau, upper tau - v) and dual, and tau and kappa, above 0. In
// the limit either tau > 0 and (v, y) / tau is optimal, or kappa > 0 and y or v is a certificate.
// Invariant: the slacks agree with v, so the bounds have no residual.
#pragma once

#include "lplb/lp/scaled_program.h"

namespace lplb::lp {

template <class T>
struct Coordinate {
  // A bound that is missing, or that fixes its variable, has a dual of 0.
  struct Side {
    T slack, dual;
  };

  // Calls `visit(side, its index, sign)`, where the slack moves by `sign` times the value.
  template <class Visit>
  LPLB_HOST_DEVICE void each_side(Visit visit) {
    if (sides[0].dual > 0) visit(sides[0], 0, T(1));
    if (sides[1].dual > 0) visit(sides[1], 1, T(-1));
  }

  // The least of the value and the slacks has the most correct digits, and sets the other two.
  LPLB_HOST_DEVICE void reconcile(const Variable<T>& variable, T tau) {
    const T none = INFINITY, width = (variable.upper - variable.lower) * tau;
    const T below = sides[0].dual > 0 ? sides[0].slack : none;
    const T above = sides[1].dual > 0 ? sides[1].slack : none;
    if (variable.is_fixed()) {
      value = variable.lower * tau;
    } else if (fabs(value) < min(below, above) / 2) {
      sides[0].slack = value - variable.lower * tau, sides[1].slack = variable.upper * tau - value;
    } else if (below < above) {
      value = variable.lower * tau + below, sides[1].slack = width - below;
    } else {
      value = variable.upper * tau - above, sides[0].slack = width - above;
    }
  }

  T value;
  Side sides[2];
  T residual;  // of the dual equation; the reduced cost of a fixed variable
  T ray;       // kept while the solver looks for a feasible point
};

template <class T>
struct Point {
  LPLB_HOST_DEVICE Point(Arena& arena, int rows, int columns)
      : at(arena.take<Coordinate<T>>(rows + columns)),
        y(arena.take<T>(round_up(rows, 4))),
        residual(arena.take<T>(rows)) {}

  // As near to 0 as a slack of 1 allows, and with every product of a slack and its dual at 1.
  template <class Team>
  LPLB_HOST_DEVICE void start(const Team& team, const ScaledProgram<T>& program) {
    constexpr T kOutOfReach = 1 / kEpsilon<T> / kEpsilon<T>;
    pairs = 0;
    team.each(program.size, [&](int j) {
      const Variable<T> v = program.variables[j];
      const T margin = min((v.upper - v.lower) / 2, T(1));
      const T value = at[j].value = min(max(T(0), v.lower + margin), v.upper - margin);
      const auto side = [&](T distance) -> typename Coordinate<T>::Side {
        if (v.is_fixed() || !(distance < kOutOfReach)) return {1, 0};
        const T slack = max(distance, margin);
        return pairs += 1, typename Coordinate<T>::Side{slack, reciprocal(slack)};
      };
      at[j].sides[0] = side(value - v.lower), at[j].sides[1] = side(v.upper - value);
    });
    team.each(round_up(program.rows, 4), [&](int i) { y[i] = 0; });
    team.sums(pairs);
    tau = kappa = 1;
  }

  LPLB_HOST_DEVICE T mu() const { return (products + tau * kappa) * reciprocal(pairs + 1); }

  Coordinate<T>* const at;
  T *const y, *const residual;  // the second is -[A -I] v
  T tau, kappa;
  T pairs, products;  // of slacks and duals: their number, and their sum
  T largest_value;
};

// Each error is relative, and the larger of that of the scaled program and that of the caller's.
template <class T>
struct Errors {
  T primal, dual, gap;
  T objective;  // of the scaled program
  bool lags;    // whether the residuals cost the objective far more than the products do
};

// Also sets the point's residuals and sums. `work` has room for the columns. Up to `most_rounding`
// of a residual may be put down to rounding.
template <class T, class Team, class Normal>
LPLB_HOST_DEVICE Errors<T> measure(const Team& team, Normal& normal, const ScaledProgram<T>& p,
                                   Point<T>& point, T* work, T most_rounding) {
  const T tau = point.tau;
  const T c_ratio = p.cost_unit * reciprocal(p.c_size);
  T primal = 0, dual = 0, largest_value = 0, largest_y = 0;
  T objective = 0, terms = 0, products = 0, loss = 0;
  const auto measure_dual = [&](int j, T product) {
    const Variable<T> v = p.variables[j];
    Coordinate<T>& at = point.at[j];
    T residual = v.cost * tau - product;
    at.each_side([&](auto side, int, T sign) {
      residual -= sign * side.dual, products += side.slack * side.dual;
    });
    at.residual = residual, objective += v.cost * at.value, terms += fabs(v.cost * at.value);
    largest_value = max(largest_value, fabs(at.value));
    if (v.is_fixed()) return;
    const T stricter = j < p.columns ? max(T(1), c_ratio * reciprocal(v.unit)) : 1;
    dual = max(dual, fabs(residual) * stricter), loss += fabs(at.value * residual);
  };
  team.each(p.columns, [&](int j) { work[j] = point.at[j].value; });
  normal.multiply(work, [&](int i, T sum) {
    const int j = p.columns + i;
    const T residual = point.residual[i] = point.at[j].value - sum, y = point.y[i];
    primal = max(primal, fabs(residual) * p.row_weight(p.variables[j]));
    loss += fabs(y * residual), largest_y = max(largest_y, fabs(y));
    measure_dual(j, -y);
  });
  normal.multiply_transposed(point.y, measure_dual);
  team.maxima(primal, dual, largest_value, largest_y);
  team.sums(objective, terms, products, loss);
  point.products = products, point.largest_value = largest_value;
  if (!isfinite(objective + products + loss)) return {INFINITY, INFINITY, INFINITY, 0};

  // No residual can be less than the rounding of a solution that is far larger than the data.
  constexpr int kRoundings = sizeof(T) == 4 ? 4 : 256;
  const auto beyond_rounding = [&](T error, T size) {
    return max(error - min(kRoundings * kEpsilon<T> * size, most_rounding * tau), T(0));
  };
  const T per_tau = reciprocal(tau);
  const T grown = min(max(largest_value * per_tau, T(1)), p.widest);
  // The parts of the gap can cancel while the objective is still off by each of them.
  const T gap = (products + loss) * per_tau;
  // An objective near 0 is held against 1, here or on the caller's scale, whichever is less.
  const T one = min(T(1), reciprocal(p.value_unit) * reciprocal(p.cost_unit));
  return {beyond_rounding(primal, largest_value) * per_tau * reciprocal(grown),
          beyond_rounding(dual, largest_y) * per_tau,
          max(gap - 2 * kEpsilon<T> * terms, T(0)) * reciprocal(max(fabs(objective), tau * one)),
          objective * per_tau, loss > 16 * products};
}

}  // namespace lplb::lp
