// What solve_lp is given, on either device.
#pragma once

#include "lplb/common/programs.h"

namespace lplb::lp {

// As in scipy.optimize.linprog.
enum Status : int32_t { kOptimal, kIterationLimit, kInfeasible, kUnbounded, kTrouble, kUndecided };

template <class T>
struct Results {
  T *x, *y, *objective;
  int32_t *status, *iterations;
};

template <class T>
struct Batch {
  Programs<T> programs;
  Results<T> results;  // contiguous
  T tolerance;
  int max_iterations;

  LPLB_HOST_DEVICE Results<T> results_of(int64_t index) const {
    const auto [x, y, objective, status, iterations] = results;
    return {x + index * programs.first.nv, y + index * programs.first.nc, objective + index,
            status + index, iterations + index};
  }
};

}  // namespace lplb::lp
