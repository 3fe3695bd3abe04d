// solve_ipm on the CPU: one thread a problem.
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <limits>
#include <numeric>
#include <type_traits>

#include "dense/normal_equations.h"
#include "ipm/solvers.h"
#include "lplb/ipm/rule.h"

namespace lplb::ipm {
namespace {

// Holds the scratch for problems of one shape.
template <class T>
class CpuSolver {
 public:
  CpuSolver(int nc, int nv)
      : nv_(nv),
        y_(nc),
        x_(nv),
        next_(nv),
        step_(nv),
        weight_(nv + nc, kRidge<T>),
        weighted_(nv),
        normal_(nc, nv) {}

  void solve(const Problem<T>& problem) {
    normal_.load(problem.a, 0, y_.size());
    std::fill(x_.begin(), x_.end(), T(1));
    Verdict<T> verdict;
    for (int done = 0; done < problem.iterations; ++done) {
      find_step(problem, done < kRefinedSteps && std::is_same_v<T, float>);
      const T top = *std::max_element(step_.begin(), step_.end()), length = step_length(top);
      for (int j = 0; j < nv_; ++j) next_[j] = x_[j] * (1 - step_[j] * length);
      if (needs_verdict(done, problem.iterations)) {
        const T objective = std::inner_product(next_.begin(), next_.end(), problem.c, T(0));
        const auto next_verdict = Verdict<T>::of(top, residual(problem), objective);
        if (verdict.stops_before(next_verdict, done)) break;
        verdict = next_verdict;
      }
      x_.swap(next_);
    }
    for (int j = 0; j < nv_; ++j) problem.x[j] = verdict.accepted ? x_[j] : kNotAccepted<T>;
    if (problem.accepted) *problem.accepted = verdict.accepted;
  }

 private:
  void find_step(const Problem<T>& problem, bool refine) {
    for (int j = 0; j < nv_; ++j) weight_[j] = x_[j] * x_[j];
    normal_.factor(weight_.data(), dense::kPivotTolerance<T>);
    std::copy_n(problem.c, nv_, step_.begin());
    project(step_.data());
    if (refine) project(step_.data());
    for (int j = 0; j < nv_; ++j) step_[j] *= x_[j];
  }

  // cost -= A^T y, where (A X^2 A^T + ridge) y = A X^2 cost.
  void project(T* cost) {
    for (int j = 0; j < nv_; ++j) weighted_[j] = weight_[j] * cost[j];
    normal_.multiply(weighted_.data(), [&](int i, T sum) { y_[i] = sum; });
    normal_.solve(y_.data());
    normal_.multiply_transposed(y_.data(), [&](int j, T sum) { cost[j] -= sum; });
  }

  // Of next_, as Verdict::of takes it.
  T residual(const Problem<T>& problem) {
    constexpr T kRuledOut = std::numeric_limits<T>::infinity();
    for (int j = 0; j < nv_; ++j)
      if (!is_admissible(next_[j], j == nv_ - 1)) return kRuledOut;
    T largest = 0;
    normal_.multiply(next_.data(), [&](int i, T sum) {
      const T miss = std::abs(sum - problem.b[i]);
      largest = std::isnan(miss) ? kRuledOut : std::max(largest, miss);
    });
    return largest;
  }

  const int nv_;
  std::vector<T> y_, x_, next_, step_, weight_, weighted_;
  dense::CpuNormalEquations<T> normal_;
};

}  // namespace

template <class T>
void solve_on_cpu(const Batch<T>& batch) {
  torch::stable::parallel_for(0, batch.count, 1, [&](int64_t begin, int64_t end) {
    CpuSolver<T> solver(batch.first.nc, batch.first.nv);
    for (int64_t index = begin; index < end; ++index) solver.solve(batch[index]);
  });
}

template void solve_on_cpu(const Batch<float>&);
template void solve_on_cpu(const Batch<double>&);

}  // namespace lplb::ipm
