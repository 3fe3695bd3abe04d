// The iteration, for one problem on one block.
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

// Thread t owns the columns t + k * kThreads, for k < System::kColumns; x is 0 past the last one.
// A System knows how A is stored. Every thread calls its two functions, and each holds a barrier:
//   step(x, step, refine)  sets step = X (c - A^T y), where (A X^2 A^T + ridge) y = A X^2 c
//   residual(x)            returns values whose largest magnitude over the block is that of A x - b
template <int kThreads, class System>
__device__ __forceinline__ void affine_scaling(System& system, const Problem<float>& problem,
                                               Reductions<kThreads>& reduce) {
  constexpr int kColumns = System::kColumns;
  const auto column = [](int k) -> int { return threadIdx.x + k * kThreads; };
  float x[kColumns];
#pragma unroll
  for (int k = 0; k < kColumns; ++k) x[k] = column(k) < problem.nv ? 1.f : 0.f;

  Verdict<float> verdict;
  for (int done = 0; done < problem.iterations; ++done) {
    float step[kColumns], next[kColumns], top = 0.f;
    system.step(x, step, done < kRefinedSteps);
#pragma unroll
    for (int k = 0; k < kColumns; ++k) top = fmaxf(top, step[k]);
    top = reduce.top.max_magnitude(top);
    const float length = step_length(top);
#pragma unroll
    for (int k = 0; k < kColumns; ++k) next[k] = x[k] * fmaf(-step[k], length, 1.f);

    if (needs_verdict(done, problem.iterations)) {
      float residual = system.residual(next), objective = 0.f;
#pragma unroll
      for (int k = 0; k < kColumns; ++k)
        if (!is_admissible(next[k], column(k) == problem.nv - 1)) residual = INFINITY;
      residual = reduce.residual.max_magnitude(residual);
      if (problem.iterations > kUnguardedSteps) {  // only the guard reads the merit
#pragma unroll
        for (int k = 0; k < kColumns; ++k)
          if (column(k) < problem.nv) objective += problem.c[column(k)] * next[k];
        objective = reduce.objective.sum(objective);
      }
      const auto next_verdict = Verdict<float>::of(top, residual, objective);
      if (verdict.stops_before(next_verdict, done)) break;
      verdict = next_verdict;
    }
#pragma unroll
    for (int k = 0; k < kColumns; ++k) x[k] = next[k];
  }

#pragma unroll
  for (int k = 0; k < kColumns; ++k)
    if (column(k) < problem.nv)
      problem.x[column(k)] = verdict.accepted ? x[k] : kNotAccepted<float>;
  if (threadIdx.x == 0 && problem.accepted) *problem.accepted = verdict.accepted;
}

}  // namespace lplb::ipm
