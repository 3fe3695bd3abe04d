// The iteration of rule.h with its vectors in memory, for the CPU and for the large kernel.
//
// It is written for any Team, and for either device's normal equations. A column always goes to the
// same member of the team, so only the products and the reductions need barriers.
//
// Invariant: x is the last iterate that was kept. The next one is in `scratch` until it is judged.
#pragma once

#include "lplb/common/arena.h"
#include "lplb/dense/pivot.h"
#include "lplb/ipm/problem.h"
#include "lplb/ipm/rule.h"

namespace lplb::ipm {

template <class T>
struct Vectors {
  // `scratch` has room for nv values. It holds nothing while the normal equations are factored.
  LPLB_HOST_DEVICE Vectors(Arena& shared, Arena& large, T* scratch, int nc, int nv)
      : y(shared.take<T>(nc)),
        x(shared.take<T>(nv)),
        step(shared.take<T>(nv)),
        scratch(scratch),
        weights(large.take<T>(nv + nc)) {}
  LPLB_HOST_DEVICE Vectors(Arena& arena, int nc, int nv)
      : Vectors(arena, arena, arena.take<T>(nv), nc, nv) {}

  T *y, *x, *step, *scratch;
  T* weights;  // x^2 for each column, and then the ridge for each row
};

template <class T, class Team, class Normal>
class Solver {
 public:
  LPLB_HOST_DEVICE Solver(const Team& team, Normal& normal, const Vectors<T>& vectors,
                          const Problem<T>& problem)
      : team_(team), normal_(normal), vectors_(vectors), problem_(problem) {}

  LPLB_HOST_DEVICE void solve() {
    team_.each(problem_.nc, [&](int i) { vectors_.weights[problem_.nv + i] = kRidge<T>; });
    team_.each(problem_.nv, [&](int j) { vectors_.x[j] = 1; });
    normal_.load([&](int i) { return problem_.a + i * problem_.nv; });
    Verdict<T> verdict;
    for (int done = 0; done < problem_.iterations; ++done) {
      const T largest_step = find_step(/*refine=*/done < kRefinedSteps && sizeof(T) == 4);
      const T length = step_length(largest_step);
      T* const next = vectors_.scratch;
      team_.each(problem_.nv,
                 [&](int j) { next[j] = moved(vectors_.x[j], vectors_.step[j], length); });
      if (needs_verdict(done, problem_.iterations)) {
        const Verdict<T> next_verdict = verdict_on(next, largest_step);
        if (verdict.stops_before(next_verdict, done)) break;
        verdict = next_verdict;
      }
      team_.each(problem_.nv, [&](int j) { vectors_.x[j] = next[j]; });
    }
    team_.each(problem_.nv,
               [&](int j) { problem_.x[j] = verdict.accepted ? vectors_.x[j] : kNotAccepted<T>; });
    if (team_.is_first() && problem_.accepted) *problem_.accepted = verdict.accepted;
  }

 private:
  // Computes d into `step`, and returns its largest entry, or 0.
  LPLB_HOST_DEVICE T find_step(bool refine) {
    T* const cost = vectors_.step;
    team_.each(problem_.nv, [&](int j) {
      vectors_.weights[j] = vectors_.x[j] * vectors_.x[j];
      cost[j] = problem_.c[j];
    });
    normal_.factor(vectors_.weights, dense::kPivotTolerance<T>);
    LPLB_ROLLED
    for (int pass = 0; pass <= refine; ++pass) {
      // cost -= A^T y, where (A X^2 A^T + ridge) y = A X^2 cost.
      team_.each(problem_.nv, [&](int j) { vectors_.scratch[j] = vectors_.weights[j] * cost[j]; });
      normal_.matrix().multiply(vectors_.scratch, [&](int i, T sum) { vectors_.y[i] = sum; });
      normal_.solve(vectors_.y);
      normal_.matrix().multiply_transposed(vectors_.y, [&](int j, T sum) { cost[j] -= sum; });
    }
    T largest_step = 0;
    team_.each(problem_.nv, [&](int j) {
      largest_step = max(largest_step, vectors_.step[j] = cost[j] * vectors_.x[j]);
    });
    team_.maxima(largest_step);
    return largest_step;
  }

  LPLB_HOST_DEVICE Verdict<T> verdict_on(const T* x, T largest_step) {
    T residual = 0, objective = 0;
    team_.each(problem_.nv, [&](int j) {
      objective += problem_.c[j] * x[j];
      if (!is_admissible(x[j], j == problem_.nv - 1)) residual = INFINITY;
    });
    normal_.matrix().multiply(x, [&](int i, T sum) {
      const T miss = fabs(sum - problem_.b[i]);
      residual = isfinite(miss) ? max(residual, miss) : INFINITY;
    });
    team_.maxima(residual);
    team_.sums(objective);
    return Verdict<T>::of(largest_step, residual, objective);
  }

  const Team& team_;
  Normal& normal_;
  const Vectors<T>& vectors_;
  const Problem<T>& problem_;
};

}  // namespace lplb::ipm
