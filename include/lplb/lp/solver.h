// Solves one linear program. Written for any Team, and either device's normal equations.
//
// It takes steps on the embedding until an iterate is optimal or gives a certificate. With
// smoothing, it leaves the embedding once the program is known to be nearly feasible, and centres.
// Invariant: the results hold the best iterate so far, until a certificate replaces it.
#pragma once

#include "lplb/lp/answer.h"
#include "lplb/lp/certificates.h"

namespace lplb::lp {

// Apart from Solver, which refers to it: an object that refers to itself cannot live in registers,
// and a kernel would then reload every pointer from local memory.
template <class T>
struct State {
  LPLB_HOST_DEVICE State(Arena& shared, Arena& large, int rows, int columns)
      : program(large, rows, columns),
        point(large, rows, columns),
        direction(shared, large, rows, columns) {}
  LPLB_HOST_DEVICE State(Arena& arena, int rows, int columns)
      : State(arena, arena, rows, columns) {}

  ScaledProgram<T> program;
  Point<T> point;
  Direction<T> direction;
};

template <class T, class Team, class Normal>
class Solver {
 public:
  LPLB_HOST_DEVICE Solver(const Team& team, Normal& normal, State<T>& state, const Batch<T>& batch,
                          int64_t index)
      : team_(team),
        normal_(normal),
        batch_(batch),
        index_(index),
        p_(state.program),
        point_(state.point),
        d_(state.direction),
        newton_(team, normal, p_, point_, d_),
        certificates_(team, normal, p_, point_, d_, batch.tolerance),
        answer_(team, p_, batch, index) {}

  LPLB_HOST_DEVICE void solve() {
    team_.each(round_up(p_.rows, 4), [&](int i) { d_.by_row[i] = 0; });
    Status status = p_.load(team_, normal_, batch_, index_);
    answer_.fill(status == kTrouble ? NAN : 0, status == kTrouble      ? NAN
                                               : status == kInfeasible ? INFINITY
                                                                       : 0);
    if (status == kUndecided) {
      // A ray makes the program unbounded only if it has a feasible point, too.
      for (; (status = iterate()) == kUnbounded; has_ray_ = true) p_.drop_cost(team_);
      if (has_ray_ && status == kOptimal) status = kUnbounded, answer_.write_ray(point_);
    }
    answer_.finish(status, iterations_);
  }

 private:
  LPLB_HOST_DEVICE Status iterate() {
    const T tolerance = batch_.tolerance;
    const T smoothing = has_ray_ ? 0 : batch_.smoothing / p_.value_unit / p_.cost_unit;
    // A smoothed point's duals grow with the smoothing, and may be far above the costs.
    const T most_rounding = smoothing > 0 ? T(0.01) : min(T(1e-5), 1000 * tolerance);
    T best = INFINITY, first_residual = 0, length = 1;
    int patience = 8;
    bool is_first = true, centres = false;
    for (bool starts = true;;) {
      if (starts) point_.start(team_, p_);
      const Errors<T> errors = measure(team_, normal_, p_, point_, d_.by_column, most_rounding);
      const T residual = max(max(errors.primal * strictness_, errors.primal + moved_), errors.dual);
      const T product = smoothing * point_.tau * point_.tau, mu = point_.mu();
      const T error = max(residual, smoothing > 0 ? off_centre(product) : errors.gap);
      if (error < best && !has_ray_) best = error, answer_.write_iterate(point_, errors.objective);
      if (error <= tolerance) return kOptimal;
      const bool is_stuck = !(length > kEpsilon<T> && kEpsilon<T> * kEpsilon<T> * point_.tau < mu);
      if (is_stuck || (!centres && point_.tau <= T(0.1) * point_.kappa)) {
        if (is_infeasible(certificates_.prove_infeasible())) return kInfeasible;
        if (!has_ray_ && certificates_.find_ray()) return kUnbounded;
      }
      if (is_stuck || !isfinite(mu)) return kTrouble;
      if (iterations_ == batch_.max_iterations) return kIterationLimit;

      if ((errors.lags || centres) && errors.dual > errors.primal) newton_.damp_less();
      if (starts) first_residual = residual;
      const bool dropped = newton_.factor(is_first ? kDependentPivot<T> : kLostPivot);
      starts = is_first && dropped, is_first = false;
      if (starts) {
        if (has_contradiction()) return kInfeasible;
        continue;
      }
      centres |= mu <= 4 * product && residual <= max(first_residual / 100, tolerance);
      // Where no point is strictly inside the bounds, less residual would only mean larger duals.
      // Smaller products would only make the equations harder for a primal residual that lags.
      const bool waits = errors.lags && errors.primal >= errors.dual && point_.kappa < point_.tau &&
                         patience-- > 0;
      length = centres || waits
                   ? newton_.centre_on(centres ? product : mu, residual > tolerance / 2 || !centres)
                   : newton_.step(mu < 4096 * kEpsilon<T> || error < 1000 * tolerance);
      ++iterations_;
    }
  }

  LPLB_HOST_DEVICE bool is_infeasible(const auto& combination) {
    if (combination.proves) answer_.write_proof(d_.by_row, d_.by_column, combination.value);
    return combination.proves;
  }

  // For rows that are dependent, or nearly so. A contradiction within the tolerance is spread over
  // the right-hand sides, or it would grow into a certificate.
  LPLB_HOST_DEVICE bool has_contradiction() {
    strictness_ = kDependentStrictness;
    LPLB_ROLLED
    for (int round = 0; round < 3; ++round) {
      const auto combination = certificates_.find_contradiction();
      if (is_infeasible(combination)) return true;
      if (!combination.cancels) break;
      T squares = 0, moved = 0;
      team_.each(p_.rows, [&](int i) { squares += d_.by_row[i] * d_.by_row[i]; });
      team_.sums(squares);
      if (!(squares > 0)) break;
      team_.each(p_.rows, [&](int i) {
        Variable<T>& row = p_.variables[p_.columns + i];
        const T shift = d_.by_row[i] * (combination.value / squares);
        row.lower -= shift, row.upper -= shift, point_.residual[i] -= shift;
        moved = max(moved, fabs(shift) * p_.row_weight(row));
      });
      team_.maxima(moved);
      moved_ += moved / p_.widest;
      if (moved < kEpsilon<T>) break;
    }
    return false;
  }

  LPLB_HOST_DEVICE T off_centre(T product) const {
    T worst = 0;
    team_.each(p_.size, [&](int j) {
      point_.at[j].each_side([&](auto side, int, T) {
        worst = max(worst, fabs(side.slack * side.dual / product - 1));
      });
    });
    team_.maxima(worst);
    return worst;
  }

  // float32 cannot spare a digit for a margin.
  static constexpr T kLostPivot = (sizeof(T) == 4 ? 1 : 4) * kEpsilon<T>;
  // A row that is only nearly dependent loses its pivot too, and then its dual stays 0, however
  // much its residual is worth. So the residuals must be this much below the tolerance.
  static constexpr T kDependentStrictness = 32;

  const Team& team_;
  Normal& normal_;
  const Batch<T>& batch_;
  const int64_t index_;
  ScaledProgram<T>& p_;
  Point<T>& point_;
  const Direction<T>& d_;
  Newton<T, Team, Normal> newton_;
  Certificates<T, Team, Normal> certificates_;
  Answer<T, Team> answer_;
  T strictness_ = 1, moved_ = 0;  // the second is the error from spreading a contradiction
  int iterations_ = 0;
  bool has_ray_ = false;
};

}  // namespace lplb::lp
