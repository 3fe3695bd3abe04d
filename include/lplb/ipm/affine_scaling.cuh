// The iteration of rule.h for one problem on one block, with x in registers.
//
// Thread t owns column t. Past the last column, its x is 0. A System knows how A is stored:
// SparseSystem or DenseSystem. Every thread calls its three functions:
//
//   step(x, refine)  returns this column's entry of d. `refine` asks for a round of iterative
//                    refinement.
//   advance(length)  tells it the length of that step.
//   residual(x)      returns a value whose largest magnitude over all threads is max |A x - b|.
//
// step() and residual() have barriers inside, and a reduction over the block follows each. Its
// barrier frees the System's shared memory for the next call.
//
// Invariant: all threads get the same bits from a reduction, and so take the same branches.
#pragma once

#include <cmath>

#include "lplb/common/reduce.cuh"
#include "lplb/ipm/problem.h"
#include "lplb/ipm/rule.h"

namespace lplb::ipm {

// Each has shared memory of its own, so no barrier is needed between two of them.
template <int kThreads>
struct Reductions {
  BlockReduction<kThreads> largest_step, residual, objective;
};

template <int kThreads, class System>
__device__ __forceinline__ void affine_scaling(System& system, const Problem<float>& problem,
                                               Reductions<kThreads>& reduce) {
  const int column = threadIdx.x;
  float x = column < problem.nv ? 1.f : 0.f;
  Verdict<float> verdict;
  for (int done = 0; done < problem.iterations; ++done) {
    const float step = system.step(x, done < kRefinedSteps);
    const float largest_step = reduce.largest_step.max_magnitude(fmaxf(step, 0.f));
    const float length = step_length(largest_step);
    system.advance(length);
    const float next = moved(x, step, length);

    if (needs_verdict(done, problem.iterations)) {
      float residual = system.residual(next), objective = 0.f;
      if (!is_admissible(next, column == problem.nv - 1)) residual = INFINITY;
      residual = reduce.residual.max_magnitude(residual);
      if (problem.iterations > kUnguardedSteps)  // else no two merits are compared
        objective = reduce.objective.sum(column < problem.nv ? problem.c[column] * next : 0.f);
      const auto next_verdict = Verdict<float>::of(largest_step, residual, objective);
      if (verdict.stops_before(next_verdict, done)) break;
      verdict = next_verdict;
    }
    x = next;
  }

  if (column < problem.nv) problem.x[column] = verdict.accepted ? x : kNotAccepted<float>;
  if (column == 0 && problem.accepted) *problem.accepted = verdict.accepted;
}

}  // namespace lplb::ipm
