// An iterate of the homogeneous self-dual embedding, and what it proves. Written for any Team.
//
//   A x = b tau,   A^T y + z = c tau,   b.y - c.x = kappa,   with x, z, tau and kappa above 0.
//
// In the limit either tau > 0 and (x, y) / tau is optimal, or kappa > 0 and y or x is a
// certificate.
#pragma once

#include "lplb/dense/pivot.h"
#include "lplb/lp/problem.h"
#include "lplb/lp/scaled_program.h"

namespace lplb::lp {

template <class T>
struct Point {
  LPLB_HOST_DEVICE Point(Arena& arena, int nc, int nv)
      : x(arena.take<T>(nv)),
        z(arena.take<T>(nv)),
        y(arena.take<T>(nc)),
        primal_residual(arena.take<T>(nc)),
        dual_residual(arena.take<T>(nv)) {}

  template <class Team>
  LPLB_HOST_DEVICE void start(const Team& team, const ScaledProgram<T>& program) {
    team.each(program.nv, [&](int j) { x[j] = z[j] = 1; });
    team.each(program.nc, [&](int i) { y[i] = 0; });
    tau = kappa = 1;
  }

  T *const x, *const z, *const y;
  T *const primal_residual, *const dual_residual;  // b tau - A x, and c tau - A^T y - z
  T tau, kappa;
  T mu;  // the mean of the products x z and tau kappa
};

// Each error is relative, and the larger of that of the scaled program and that of the caller's.
template <class T>
struct Errors {
  T of_solution, of_infeasibility, of_ray;
  T objective;  // of the scaled program
  T b_y, c_x;

  LPLB_HOST_DEVICE Status verdict(T tolerance) const {
    if (of_solution <= tolerance) return kOptimal;
    if (of_infeasibility <= tolerance) return kInfeasible;
    return of_ray <= tolerance ? kUnbounded : kUndecided;
  }
};

// Also sets the point's residuals and mu.
template <class T, class Team, class Normal>
LPLB_HOST_DEVICE Errors<T> measure(const Team& team, Normal& normal, const ScaledProgram<T>& p,
                                   Point<T>& point) {
  const T tau = point.tau, per_a = 1 / p.a_size;
  const T b_ratio = p.b_unit / p.b_size, c_ratio = p.c_unit / p.c_size;
  T primal = 0, dual = 0, a_x = 0, a_y = 0;
  T b_y = 0, c_x = 0, b_y_terms = 0, c_x_terms = 0, x_z = 0, slack = 0;
  normal.multiply(point.x, [&](int i, T sum) {
    const T residual = point.primal_residual[i] = p.b[i] * tau - sum, term = p.b[i] * point.y[i];
    primal = greatest(primal, magnitude(residual) * greatest(T(1), p.row_unit[i] * b_ratio));
    a_x = greatest(a_x, magnitude(sum) * greatest(T(1), p.row_unit[i] * per_a / c_ratio));
    b_y += term, b_y_terms += magnitude(term), slack += magnitude(point.y[i] * residual);
  });
  normal.multiply_transposed(point.y, [&](int j, T sum) {
    const T residual = point.dual_residual[j] = p.c[j] * tau - sum - point.z[j],
            term = p.c[j] * point.x[j];
    dual = greatest(dual, magnitude(residual) * greatest(T(1), p.column_unit[j] * c_ratio));
    a_y = greatest(a_y, sum * greatest(T(1), p.column_unit[j] * per_a / b_ratio));
    c_x += term, c_x_terms += magnitude(term), x_z += point.x[j] * point.z[j];
    slack += magnitude(point.x[j] * residual);
  });
  team.maxima(primal, dual, a_x, a_y);
  team.sums(b_y, c_x, b_y_terms, c_x_terms, x_z, slack);
  point.mu = (x_z + tau * point.kappa) / (p.nv + 1);
  if (!is_finite(point.mu + b_y + c_x + slack)) return {INFINITY, INFINITY, INFINITY};

  // The terms of the gap can cancel while the objective is still off by each of them.
  const T rounding = 16 * dense::kPivotTolerance<T>;
  slack = greatest(slack - rounding * (b_y_terms + c_x_terms) * tau, T(0));
  const T gap = greatest(magnitude(c_x - b_y), (x_z + slack) / tau);
  // An objective near 0 is held against 1, here or on the caller's scale, whichever is less.
  const T objective_size = greatest(magnitude(c_x), tau * least(T(1), 1 / p.b_unit / p.c_unit));
  // A certificate must be more than the rounding of its terms. While tau is not small, it may
  // still be a large solution.
  const auto certificate = [&](T violation, T value, T terms) -> T {
    const bool counts = value > rounding * terms && tau <= T(0.01) * point.kappa;
    return counts ? violation / value : T(INFINITY);
  };
  return {greatest(greatest(primal, dual) / tau, gap / objective_size),
          certificate(a_y, b_y, b_y_terms),
          certificate(a_x, -c_x, c_x_terms),
          c_x / tau,
          b_y,
          c_x};
}

}  // namespace lplb::lp
