// A program in the solver's own form, with all of its parts of a size near 1. For any Team.
//
//   min c.v   with [A -I] v = 0 and lower <= v <= upper.
//
// The variables v are the caller's x, and then the value of each row. So a right-hand side is a
// bound like any other, and an equation fixes its variable. Nothing is shifted and every factor is
// a power of two, so scaling rounds nothing.
#pragma once

#include <limits>

#include "lplb/common/arena.h"
#include "lplb/common/matrix_view.h"
#include "lplb/lp/problem.h"

namespace lplb::lp {

template <class T>
struct alignas(16) Variable {
  T lower, upper, cost;
  // The caller's value is ours times unit * value_unit, and its cost ours times cost_unit / unit.
  T unit;

  LPLB_HOST_DEVICE bool is_fixed() const { return lower == upper; }
  // The bound that stops a change in this direction.
  LPLB_HOST_DEVICE T bound_towards(T direction) const { return direction < 0 ? lower : upper; }
};

template <class T>
struct ScaledProgram {
  LPLB_HOST_DEVICE ScaledProgram(Arena& arena, int rows, int columns)
      : rows(rows),
        columns(columns),
        size(rows + columns),
        variables(arena.take<Variable<T>>(size)) {}

  // kTrouble if a value is NaN or infinite where it may not be, and kInfeasible if bounds cross.
  template <class Team, class Normal>
  LPLB_HOST_DEVICE Status load(const Team& team, Normal& normal, const Batch<T>& batch,
                               int64_t index) {
    const int first_equation = batch.inequalities.count;
    normal.load(batch.inequalities.a[index], 0, first_equation);
    normal.load(batch.equations.a[index], first_equation, batch.equations.count);
    T poison = 0, crossed = 0;
    b_size = c_size = 0;
    team.each(size, [&](int j) {
      const Variable<T> v = variables[j] = read(batch, index, j);
      if (!isfinite(v.cost) || v.lower != v.lower || v.upper != v.upper) poison = 1;
      if (v.lower > v.upper || v.lower == T(INFINITY) || v.upper == -T(INFINITY)) crossed = 1;
      if (j >= columns && isfinite(v.upper)) b_size = max(b_size, fabs(v.upper));
      c_size = max(c_size, fabs(v.cost));
    });
    team.sync();
    // With the rows first, the units in which the caller wrote them have no effect.
    a_size = normalize(team, normal.matrix(), rows, columns, poison, [&](int i, T factor) {
      Variable<T>& row = variables[columns + i];
      row.unit = 1 / factor;
      return isfinite(row.upper) ? factor : 0;
    });
    normalize(team, normal.matrix().transposed(), columns, rows, poison,
              [&](int j, T factor) { return variables[j].unit = factor; });
    choose_units(team, poison, crossed);
    return poison ? kTrouble : crossed ? kInfeasible : kUndecided;
  }

  // Leaves the question whether there is a feasible point.
  template <class Team>
  LPLB_HOST_DEVICE void drop_cost(const Team& team) const {
    team.each(size, [&](int j) { variables[j].cost = 0; });
  }

  // For a row's residual, which is to be small both here and on the caller's scale.
  LPLB_HOST_DEVICE T row_weight(const Variable<T>& row) const {
    return max(T(1), row.unit * value_unit * reciprocal(b_size));
  }

  const int rows, columns, size;
  Variable<T>* const variables;
  T value_unit, cost_unit;
  T a_size, b_size, c_size;  // the caller's largest finite magnitudes, or else 1
  T widest;                  // our largest finite bound of a variable that is not fixed, or 1

 private:
  LPLB_HOST_DEVICE Variable<T> read(const Batch<T>& batch, int64_t index, int j) const {
    constexpr T kNone = INFINITY;
    if (j < columns)
      return {batch.lower.values.data ? batch.lower.values[index][j] : 0,
              batch.upper.values.data ? batch.upper.values[index][j] : kNone, batch.c[index][j], 1};
    const int equation = j - columns - batch.inequalities.count;
    if (equation < 0) return {-kNone, batch.inequalities.b[index][j - columns], 0, 1};
    const T b = batch.equations.b[index][equation];
    return fabs(b) == kNone ? Variable<T>{-kNone, kNone, 0, 1} : Variable<T>{b, b, 0, 1};
  }

  // Multiplies each row by `choose(i, factor)`, where `factor` gives it a largest magnitude from 1
  // to 2. Returns the largest that this member saw. Ends with a barrier.
  template <class Team, class Choose>
  LPLB_HOST_DEVICE static T normalize(const Team& team, MatrixView<T> m, int rows, int columns,
                                      T& poison, Choose choose) {
    T largest_seen = 0;
    team.each(rows, [&](int i) {
      T largest = 0, zero = 0;  // 0 times a value that is not finite is NaN
      for (int j = 0; j < columns; ++j) largest = max(largest, fabs(m(i, j))), zero += 0 * m(i, j);
      if (zero != 0) poison = 1;
      const T factor = choose(i, 1 / power_of_two_near(largest));
      if (factor) largest_seen = max(largest_seen, largest);
      if (factor != 1) m.scale_row(i, columns, factor);
    });
    team.sync();
    return largest_seen;
  }

  // A bound that keeps its variable away from 0 says how large the solution is at least. Any other
  // may be far from it, so those count only by their geometric mean, and the rows' before all.
  template <class Team>
  LPLB_HOST_DEVICE void choose_units(const Team& team, T& poison, T& crossed) {
    T forced = 0, row_exponents = 0, row_count = 0, exponents = 0, count = 0;
    cost_unit = widest = 0;
    team.each(size, [&](int j) {
      const Variable<T> v = variables[j];
      const T per_unit = 1 / v.unit;
      cost_unit = max(cost_unit, fabs(v.cost) * v.unit);
      forced = max(forced, max(v.lower, -v.upper) * per_unit);
      const auto note = [&](T bound) {
        const T far = fabs(bound) * per_unit;
        if (v.is_fixed() || !(far > 0 && isfinite(far))) return;
        const T exponent = std::ilogb(far);
        widest = max(widest, far), exponents += exponent, count += 1;
        if (j >= columns) row_exponents += exponent, row_count += 1;
      };
      note(v.lower), note(v.upper);
    });
    team.maxima(a_size, b_size, c_size, poison, crossed);
    team.maxima(cost_unit, forced, widest);
    if (widest > 0) {
      team.sums(row_exponents, row_count, exponents, count);
      const T typical = std::exp2(row_count ? row_exponents / row_count : exponents / count);
      // Without such rows, the columns' bounds count only where nothing else gives a size.
      if (row_count || forced < typical * kEpsilon<T>) forced = max(forced, typical);
    }
    value_unit = power_of_two_near(forced), cost_unit = power_of_two_near(cost_unit);
    const T per_value = 1 / value_unit, per_cost = 1 / cost_unit;
    widest = max(widest * per_value, T(1));
    if (a_size == 0) a_size = 1;
    if (b_size == 0) b_size = a_size * value_unit;
    if (c_size == 0) c_size = 1;
    team.each(size, [&](int j) {
      Variable<T>& v = variables[j];
      const T per_unit = 1 / v.unit;
      v = {v.lower * per_unit * per_value, v.upper * per_unit * per_value,
           v.cost * v.unit * per_cost, v.unit};
    });
    team.sync();
  }

  // One that can be inverted; 1 for a value that is 0 or not finite.
  LPLB_HOST_DEVICE static T power_of_two_near(T value) {
    if (!(value > 0 && isfinite(value))) return 1;
    return std::ldexp(T(1), max(std::ilogb(value), +std::numeric_limits<T>::min_exponent));
  }
};

}  // namespace lplb::lp
