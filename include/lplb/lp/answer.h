// Writes one program's results in the caller's units. Written for any Team.
//
// Invariant: an entry is always written by the same member, so the last write is the one that
// stays.
#pragma once

#include "lplb/lp/point.h"

namespace lplb::lp {

template <class T, class Team>
class Answer {
 public:
  // Of one variable, in the solver's units. A row has only the first, which is its y.
  struct Entry {
    T marginal, upper_marginal, value;
  };

  LPLB_HOST_DEVICE Answer(const Team& team, const ScaledProgram<T>& program, const Batch<T>& batch,
                          int64_t index)
      : team_(team), p_(program), batch_(batch), index_(index) {}

  LPLB_HOST_DEVICE void write_iterate(const Point<T>& point, T objective) {
    const T per_tau = 1 / point.tau;
    write(p_.value_unit, p_.cost_unit, [&](int j) -> Entry {
      const Variable<T> v = p_.variables[j];
      const Coordinate<T>& at = point.at[j];
      if (j >= p_.columns) {
        const T y = point.y[j - p_.columns] * per_tau;
        return {v.is_fixed() ? y : isfinite(v.upper) ? min(y, T(0)) : 0};
      }
      if (v.is_fixed()) return by_sign(at.residual * per_tau, v.lower);
      return {at.sides[0].dual * per_tau, 0 - at.sides[1].dual * per_tau,
              min(max(at.value * per_tau, v.lower), v.upper)};
    });
    objective_ = fitted(objective * p_.value_unit * p_.cost_unit);
  }

  // With a dual objective of 1.
  LPLB_HOST_DEVICE void write_proof(const T* y, const T* reduced_costs, T value) {
    write(0, 1 / value / p_.value_unit, [&](int j) {
      return j < p_.columns ? by_sign(reduced_costs[j], 0) : Entry{y[j - p_.columns]};
    });
    objective_ = INFINITY;
  }

  LPLB_HOST_DEVICE void write_ray(const Point<T>& point) {
    write(1 / p_.cost_unit, 0,
          [&](int j) { return Entry{0, 0, j < p_.columns ? point.at[j].ray : 0}; });
    objective_ = -INFINITY;
  }

  LPLB_HOST_DEVICE void fill(T entries, T objective) {
    write(1, 1, [&](int) { return Entry{entries, entries, entries}; });
    objective_ = objective;
  }

  // An optimum that is fine once scaled may not fit the caller's type.
  LPLB_HOST_DEVICE void finish(Status status, int iterations) const {
    if (team_.any(overflowed_) && status == kOptimal) status = kTrouble;
    if (!team_.is_first()) return;
    batch_.objective[index_] = objective_;
    batch_.status[index_] = status, batch_.iterations[index_] = iterations;
  }

 private:
  static constexpr T kLargest = std::numeric_limits<T>::max();

  LPLB_HOST_DEVICE static Entry by_sign(T reduced_cost, T value) {
    return {max(reduced_cost, T(0)), min(reduced_cost, T(0)), value};
  }

  LPLB_HOST_DEVICE T fitted(T value) {
    if (!(fabs(value) > kLargest)) return value;
    return overflowed_ = true, value < 0 ? -kLargest : kLargest;
  }

  template <class EntryOf>
  LPLB_HOST_DEVICE void write(T value_unit, T cost_unit, EntryOf entry_of) {
    overflowed_ = false;
    team_.each(p_.size, [&](int j) {
      const Entry entry = entry_of(j);
      const T unit = p_.variables[j].unit;
      const auto put = [&](PerProgram<T> marginals, int at, T marginal) {
        if (marginals.data) marginals[index_][at] = fitted(marginal * cost_unit / unit);
      };
      const int equation = j - p_.columns - batch_.inequalities.count;
      if (equation >= 0) return put(batch_.equations.marginals, equation, entry.marginal);
      if (j >= p_.columns)
        return put(batch_.inequalities.marginals, j - p_.columns, entry.marginal);
      batch_.x[index_][j] = fitted(entry.value * value_unit * unit);
      put(batch_.lower.marginals, j, entry.marginal);
      put(batch_.upper.marginals, j, entry.upper_marginal);
    });
  }

  const Team& team_;
  const ScaledProgram<T>& p_;
  const Batch<T>& batch_;
  const int64_t index_;
  T objective_ = 0;
  bool overflowed_ = false;
};

}  // namespace lplb::lp
