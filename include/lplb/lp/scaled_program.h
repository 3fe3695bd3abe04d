// A program whose rows, columns, b and c are all of a size near 1. Written for any Team.
//
// Every factor is a power of two, so scaling rounds nothing, and a residual here is the caller's
// residual times a known factor.
#pragma once

#include <limits>

#include "lplb/common/arena.h"
#include "lplb/common/matrix_view.h"
#include "lplb/common/programs.h"

namespace lplb::lp {

template <class T>
struct ScaledProgram {
  LPLB_HOST_DEVICE ScaledProgram(Arena& arena, int rows, int columns)
      : nc(rows),
        nv(columns),
        b(arena.take<T>(nc)),
        c(arena.take<T>(nv)),
        row_unit(arena.take<T>(nc)),
        column_unit(arena.take<T>(nv)) {}

  // Scales `a`, a copy of the program's A, in place. False if a value is not finite.
  template <class Team>
  LPLB_HOST_DEVICE bool load(const Team& team, const Program<T>& program, MatrixView<T> a) {
    T poison = 0;  // 0 times a value that is not finite is NaN
    // With the rows first, the units in which the caller wrote them have no effect.
    a_size = normalize_rows(team, a, nc, nv, row_unit, poison);
    normalize_rows(team, a.transposed(), nv, nc, column_unit, poison);
    b_size = c_size = b_unit = c_unit = 0;
    team.each(nc, [&](int i) {
      const T value = program.b[i];
      b_size = greatest(b_size, magnitude(value)), poison += 0 * value;
      b_unit = greatest(b_unit, magnitude(b[i] = value / row_unit[i]));
    });
    team.each(nv, [&](int j) {
      const T value = program.c[j];
      c_size = greatest(c_size, magnitude(value)), poison += 0 * value;
      c_unit = greatest(c_unit, magnitude(c[j] = value / column_unit[j]));
    });
    team.maxima(a_size, b_size, c_size, b_unit, c_unit);
    b_unit = power_of_two_near(b_unit), c_unit = power_of_two_near(c_unit);
    if (a_size == 0) a_size = 1;
    if (b_size == 0) b_size = 1;
    if (c_size == 0) c_size = 1;
    team.each(nc, [&](int i) { b[i] /= b_unit; });
    team.each(nv, [&](int j) { c[j] /= c_unit; });
    return !team.any(poison != 0);
  }

  // Leaves the question whether there is a feasible point.
  template <class Team>
  LPLB_HOST_DEVICE void drop_cost(const Team& team) const {
    team.each(nv, [&](int j) { c[j] = 0; });
  }

  const int nc, nv;
  T *const b, *const c;
  // The caller's A(i, j) is ours times row_unit[i] * column_unit[j], its b[i] is ours times
  // row_unit[i] * b_unit, and its c[j] is ours times column_unit[j] * c_unit.
  T *const row_unit, *const column_unit;
  T b_unit, c_unit;
  T a_size, b_size, c_size;  // the caller's largest magnitudes, or 1 for all zeros

 private:
  // Gives each row a largest magnitude from 1 to 2, and returns the largest that this member saw.
  // Ends with a barrier.
  template <class Team>
  LPLB_HOST_DEVICE static T normalize_rows(const Team& team, MatrixView<T> m, int rows, int columns,
                                           T* units, T& poison) {
    T largest_seen = 0;
    team.each(rows, [&](int i) {
      T largest = 0;
      for (int j = 0; j < columns; ++j)
        largest = greatest(largest, magnitude(m(i, j))), poison += 0 * m(i, j);
      largest_seen = greatest(largest_seen, largest);
      const T factor = 1 / (units[i] = power_of_two_near(largest));
      for (int j = 0; j < columns; ++j) m(i, j) *= factor;
    });
    team.sync();
    return largest_seen;
  }

  // One that can be inverted; 1 for a value that is 0 or not finite.
  LPLB_HOST_DEVICE static T power_of_two_near(T value) {
    if (!(value > 0 && is_finite(value))) return 1;
    return std::ldexp(T(1), greatest(std::ilogb(value), std::numeric_limits<T>::min_exponent));
  }
};

}  // namespace lplb::lp
