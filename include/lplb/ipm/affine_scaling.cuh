// The iteration of rule.h for one problem on one block, with x in registers.
//
// Thread t owns column t, and its x is 0 past the last one. A System knows how A is stored. Every
// thread calls its two functions, and each holds a barrier:
//   step(x, length, refine)  returns X (c - A^T y), where (A X^2 A^T + ridge) y = A X^2 c;
//                            `length` is that of the step that led to x
//   residual(x)              returns values whose largest magnitude is that of A x - b
// A reduction, with its barrier, follows each. So all threads take the same branches.
#pragma once

#include <cmath>

#include "lplb/common/reduce.cuh"
#include "lplb/ipm/problem.h"
#include "lplb/ipm/rule.h"

namespace lplb::ipm {

template <int kThreads>
struct Reductions {
  BlockReduction<kThreads> top, residual, objective;
};

template <int kThreads, class System>
__device__ __forceinline__ void affine_scaling(System& system, const Problem<float>& problem,
                                               Reductions<kThreads>& reduce) {
  const int column = threadIdx.x;
  float x = column < problem.nv ? 1.f : 0.f, length = 0.f;
  Verdict<float> verdict;
  for (int done = 0; done < problem.iterations; ++done) {
    const float step = system.step(x, length, done < kRefinedSteps);
    const float top = reduce.top.max_magnitude(fmaxf(step, 0.f));
    length = step_length(top);
    const float next = moved(x, step, length);

    if (needs_verdict(done, problem.iterations)) {
      float residual = system.residual(next), objective = 0.f;
      if (!is_admissible(next, column == problem.nv - 1)) residual = INFINITY;
      residual = reduce.residual.max_magnitude(residual);
      if (problem.iterations > kUnguardedSteps)  // only the guard reads the merit
        objective = reduce.objective.sum(column < problem.nv ? problem.c[column] * next : 0.f);
      const auto next_verdict = Verdict<float>::of(top, residual, objective);
      if (verdict.stops_before(next_verdict, done)) break;
      verdict = next_verdict;
    }
    x = next;
  }

  if (column < problem.nv) problem.x[column] = verdict.accepted ? x : kNotAccepted<float>;
  if (column == 0 && problem.accepted) *problem.accepted = verdict.accepted;
}

}  // namespace lplb::ipm
