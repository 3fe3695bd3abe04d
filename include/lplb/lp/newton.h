// One step of Mehrotra's predictor-corrector method on the embedding. Written for any Team.
//
// The step is taken from y / tau, with the cost c - A^T y / tau. That changes nothing in exact
// arithmetic, but the large weights near the end then multiply small numbers.
#pragma once

#include "lplb/lp/point.h"

namespace lplb::lp {

// The step in x, z and y, and the arrays that lead to it.
template <class T>
struct Direction {
  LPLB_HOST_DEVICE Direction(Arena& arena, int nc, int nv)
      : x(arena.take<T>(nv)),
        z(arena.take<T>(nv)),
        u(arena.take<T>(nv)),
        weight(arena.take<T>(nv)),
        cost(arena.take<T>(nv)),
        work(arena.take<T>(nv)),
        y(arena.take<T>(nc)),
        v(arena.take<T>(nc)) {}

  T *const x, *const z, *const u, *const weight, *const cost, *const work;
  T *const y, *const v;
};

template <class T, class Team, class Normal>
class Newton {
 public:
  LPLB_HOST_DEVICE Newton(const Team& team, Normal& normal, const ScaledProgram<T>& program,
                          Point<T>& point, const Direction<T>& direction)
      : team_(team), normal_(normal), p_(program), at_(point), d_(direction) {}

  // Whether a pivot was dropped.
  LPLB_HOST_DEVICE bool factor(T tolerance) {
    team_.each(p_.nv, [&](int j) { d_.weight[j] = at_.x[j] / (at_.z[j] + kDamping * at_.x[j]); });
    return normal_.factor(d_.weight, tolerance);
  }

  // After factor() at the start. No step can mend dependent rows that contradict each other, since
  // their pivots are dropped. Returns by how much they do, and sets y to the combination that shows
  // it.
  LPLB_HOST_DEVICE T find_contradiction() {
    T largest = 0;
    team_.each(p_.nv, [&](int j) { d_.x[j] = 0; });
    for (int round = 0; round < 2; ++round) remove_residual(T(1), T(0), at_.y);
    normal_.multiply(d_.x, [&](int i, T sum) {
      largest = greatest(largest, magnitude(at_.y[i] = p_.b[i] - sum));
    });
    for (int round = 0; round < 2; ++round) {
      normal_.multiply_transposed(at_.y, [&](int j, T sum) { d_.work[j] = sum; });
      normal_.multiply(d_.work, [&](int i, T sum) { d_.v[i] = sum; });
      normal_.solve(d_.v);
      team_.each(p_.nc, [&](int i) { at_.y[i] -= d_.v[i]; });
    }
    team_.maxima(largest);
    return largest;
  }

  // After factor(). Returns the step's length.
  LPLB_HOST_DEVICE T step() {
    const T tau = at_.tau, kappa = at_.kappa, per_tau = 1 / tau;
    T gap = 0;
    team_.each(p_.nv, [&](int j) {
      d_.cost[j] = (at_.z[j] + at_.dual_residual[j]) * per_tau;
      gap += d_.cost[j] * at_.x[j], d_.x[j] = d_.z[j] = 0;
    });
    // (u, v) is what (dx, dy) gains for each unit of dtau.
    T slope = solve([&](int j) { return d_.cost[j]; }, [&](int i) { return p_.b[i]; }, d_.u, d_.v);
    team_.sums(gap, slope);
    gap += kappa, slope += kappa * per_tau;

    // The predictor aims at products of 0. The corrector aims at `centre`, and makes up for the
    // predictor's second-order terms.
    T sigma = 0, dtau = 0, dkappa = 0, length;
    for (int corrects = 0; corrects < 2; ++corrects) {
      const T centre = sigma * at_.mu, eta = 1 - sigma;
      const T kappa_target = (centre - dtau * dkappa) * per_tau - kappa;
      team_.each(p_.nv,
                 [&](int j) { d_.z[j] = (centre - d_.x[j] * d_.z[j]) / at_.x[j] - at_.z[j]; });
      T gain = solve([&](int j) { return eta * at_.dual_residual[j] - d_.z[j]; },
                     [&](int i) { return eta * at_.primal_residual[i]; }, d_.x, d_.y);
      team_.sums(gain);
      dtau = (eta * gap + kappa_target - gain) / slope;
      dkappa = kappa_target - kappa * per_tau * dtau;
      team_.each(p_.nv, [&](int j) { d_.x[j] += d_.u[j] * dtau; });
      if (corrects) {
        team_.each(p_.nc, [&](int i) { d_.y[i] += (d_.v[i] + at_.y[i] * per_tau) * dtau; });
        remove_residual(dtau, eta, d_.y);
      }

      T shrinkage = greatest(-dtau * per_tau, -dkappa / kappa);
      team_.each(p_.nv, [&](int j) {
        const T relative = d_.x[j] / at_.x[j];
        d_.z[j] -= at_.z[j] * relative;
        shrinkage = greatest(shrinkage, greatest(-relative, -d_.z[j] / at_.z[j]));
      });
      team_.maxima(shrinkage);
      const T reach = corrects ? kReach : 1;
      length = shrinkage > reach ? reach / shrinkage : 1;
      sigma = (1 - length) * (1 - length) * least(1 - length, kMostCentring);
    }

    team_.each(p_.nv, [&](int j) { at_.x[j] += length * d_.x[j], at_.z[j] += length * d_.z[j]; });
    team_.each(p_.nc, [&](int i) { at_.y[i] += length * d_.y[i]; });
    at_.tau += length * dtau, at_.kappa += length * dkappa;
    return length;
  }

 private:
  static constexpr T kReach = 0.99;  // of the way to the boundary
  // Caps the weights. Unchecked, the largest ones would drown the small pivots of a program that is
  // nearly degenerate, and the primal residual would stall.
  static constexpr T kDamping = 2048 * dense::kPivotTolerance<T>;
  static constexpr T kMostCentring = 0.3;

  // A^T dy - dx / weight = dual(j), and A dx = primal(i). Returns this member's part of
  // b.dy - cost.dx.
  template <class Dual, class Primal>
  LPLB_HOST_DEVICE T solve(Dual dual, Primal primal, T* dx, T* dy) {
    T gain = 0;
    team_.each(p_.nv, [&](int j) { d_.work[j] = d_.weight[j] * (dx[j] = dual(j)); });
    normal_.multiply(d_.work, [&](int i, T sum) { dy[i] = sum + primal(i); });
    normal_.solve(dy);
    team_.each(p_.nc, [&](int i) { gain += p_.b[i] * dy[i]; });
    normal_.multiply_transposed(
        dy, [&](int j, T sum) { gain -= d_.cost[j] * (dx[j] = d_.weight[j] * (sum - dx[j])); });
    return gain;
  }

  // One round of refinement towards A dx = b dtau + eta * primal_residual. Overwrites v.
  LPLB_HOST_DEVICE void remove_residual(T dtau, T eta, T* dy) {
    normal_.multiply(
        d_.x, [&](int i, T sum) { d_.v[i] = p_.b[i] * dtau + eta * at_.primal_residual[i] - sum; });
    normal_.solve(d_.v);
    team_.each(p_.nc, [&](int i) { dy[i] += d_.v[i]; });
    normal_.multiply_transposed(d_.v, [&](int j, T sum) { d_.x[j] += d_.weight[j] * sum; });
  }

  const Team& team_;
  Normal& normal_;
  const ScaledProgram<T>& p_;
  Point<T>& at_;
  const Direction<T>& d_;
};

}  // namespace lplb::lp
