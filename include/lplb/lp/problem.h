// What the solver of general linear programs is given, on either device.
#pragma once

#include "lplb/common/programs.h"

namespace lplb::lp {

// As in scipy.optimize.linprog.
enum Status : int32_t { kOptimal, kIterationLimit, kInfeasible, kUnbounded, kTrouble, kUndecided };

// An array for each program of a batch. A stride of 0 shares one among all. It may be null.
template <class T>
struct PerProgram {
  T* data;
  int64_t stride;

  LPLB_HOST_DEVICE T* operator[](int64_t index) const { return data + index * stride; }
};

// The rows a x <= b, or else a x = b. `a` is stored row by row.
template <class T>
struct Rows {
  int count;
  PerProgram<const T> a, b;
  PerProgram<T> marginals;
};

// Without values, the lower bounds are 0 and the upper ones infinite.
template <class T>
struct Bounds {
  PerProgram<const T> values;
  PerProgram<T> marginals;
};

// min c.x, subject to both kinds of rows and of bounds.
template <class T>
struct Batch {
  int64_t count;
  int columns;
  PerProgram<const T> c;
  Rows<T> inequalities, equations;
  Bounds<T> lower, upper;
  PerProgram<T> x;
  T* objective;
  int32_t *status, *iterations;
  T tolerance, smoothing;  // the second is 0 for the optimum itself
  int max_iterations;

  LPLB_HOST_DEVICE int rows() const { return inequalities.count + equations.count; }
};

}  // namespace lplb::lp
