// Solves one linear program after another. Written for any Team, and either device's normal
// equations.
#pragma once

#include "lplb/lp/newton.h"

namespace lplb::lp {

// Apart from Solver, which refers to it: an object that refers to itself cannot live in registers,
// and a kernel would then reload every pointer from local memory.
template <class T>
struct State {
  LPLB_HOST_DEVICE State(Arena& arena, int nc, int nv)
      : program(arena, nc, nv), point(arena, nc, nv), direction(arena, nc, nv) {}

  ScaledProgram<T> program;
  Point<T> point;
  Direction<T> direction;
};

template <class T, class Team, class Normal>
class Solver {
 public:
  LPLB_HOST_DEVICE Solver(const Team& team, Normal& normal, State<T>& state, const Batch<T>& batch)
      : team_(team),
        normal_(normal),
        batch_(batch),
        p_(state.program),
        point_(state.point),
        newton_(team, normal, p_, point_, state.direction) {}

  LPLB_HOST_DEVICE void solve(int64_t index) {
    const Program<T> program = batch_.programs[index];
    out_ = batch_.results_of(index), iterations_ = 0, objective_ = NAN;
    write_x(0, T(NAN)), write_y(0, T(NAN));
    Status status = kTrouble;
    if (p_.load(team_, program, normal_.load(program.a))) {
      // A ray makes the program unbounded only if it has a feasible point, too.
      for (has_ray_ = false; (status = iterate()) == kUnbounded; has_ray_ = true)
        p_.drop_cost(team_);
      if (has_ray_ && status == kOptimal) status = kUnbounded;
    }
    if (status == kInfeasible) objective_ = INFINITY;
    if (status == kUnbounded) objective_ = -INFINITY;
    if (status == kOptimal && overflowed()) status = kTrouble;
    team_.each(1, [&](int) {
      *out_.objective = objective_, *out_.status = status, *out_.iterations = iterations_;
    });
  }

 private:
  static constexpr T kEpsilon = dense::kPivotTolerance<T>;

  // Leaves the certificate in the results, or else the best iterate.
  LPLB_HOST_DEVICE Status iterate() {
    point_.start(team_, p_);
    T best = INFINITY;
    for (bool is_first = true;; is_first = false, ++iterations_) {
      const Errors<T> errors = measure(team_, normal_, p_, point_);
      const Status verdict = errors.verdict(batch_.tolerance);
      if (verdict == kInfeasible) return write_infeasible(errors);
      if (verdict == kUnbounded) return write_ray(errors);
      if (errors.of_solution < best && !has_ray_) best = errors.of_solution, write_iterate(errors);
      if (verdict == kOptimal) return kOptimal;
      if (!(kEpsilon * kEpsilon < point_.mu && is_finite(point_.mu))) return kTrouble;
      if (iterations_ == batch_.max_iterations) return kIterationLimit;

      // The first weights are all 1, so a small pivot there can only mean dependent rows.
      const bool dropped = newton_.factor((is_first ? 256 : 1) * kEpsilon);
      if (is_first && dropped && has_contradiction()) return kInfeasible;
      if (!(newton_.step() > kEpsilon)) return kTrouble;
    }
  }

  LPLB_HOST_DEVICE bool has_contradiction() {
    // With a margin, since the caller's scale may be the stricter one.
    const bool is_large = newton_.find_contradiction() > batch_.tolerance / 8;
    // Measured with tau = 0, y stands as a certificate. The second round is the start again.
    for (int round = 0; round < 2; ++round) {
      if (round == 0)
        point_.tau = 0;
      else
        point_.start(team_, p_);
      const Errors<T> errors = measure(team_, normal_, p_, point_);
      if (is_large && errors.of_infeasibility <= batch_.tolerance)
        return write_infeasible(errors), true;
    }
    return false;
  }

  LPLB_HOST_DEVICE void write_iterate(const Errors<T>& errors) {
    write_x(p_.b_unit / point_.tau), write_y(p_.c_unit / point_.tau);
    objective_ = errors.objective * p_.b_unit * p_.c_unit;
  }

  // With b.y = 1.
  LPLB_HOST_DEVICE Status write_infeasible(const Errors<T>& errors) {
    write_x(0), write_y(1 / errors.b_y / p_.b_unit);
    return kInfeasible;
  }

  // With c.x = -1.
  LPLB_HOST_DEVICE Status write_ray(const Errors<T>& errors) {
    write_x(-1 / errors.c_x / p_.c_unit), write_y(0), objective_ = NAN;
    return kUnbounded;
  }

  LPLB_HOST_DEVICE void write_x(T factor, T otherwise = 0) const {
    team_.each(p_.nv, [&](int j) {
      out_.x[j] = factor ? point_.x[j] * factor / p_.column_unit[j] : otherwise;
    });
  }
  LPLB_HOST_DEVICE void write_y(T factor, T otherwise = 0) const {
    team_.each(p_.nc, [&](int i) {
      out_.y[i] = factor ? point_.y[i] * factor / p_.row_unit[i] : otherwise;
    });
  }

  // An answer that is fine once scaled may not fit the caller's type.
  LPLB_HOST_DEVICE bool overflowed() const {
    bool found = !is_finite(objective_);
    team_.each(p_.nv, [&](int j) { found |= !is_finite(out_.x[j]); });
    team_.each(p_.nc, [&](int i) { found |= !is_finite(out_.y[i]); });
    return team_.any(found);
  }

  const Team& team_;
  Normal& normal_;
  const Batch<T>& batch_;
  ScaledProgram<T>& p_;
  Point<T>& point_;
  Newton<T, Team, Normal> newton_;
  Results<T> out_;
  T objective_;
  int iterations_;
  bool has_ray_;
};

}  // namespace lplb::lp
