// solve_ipm on the CPU: one thread a problem.
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <limits>
#include <numeric>
#include <type_traits>

#include "dense/cholesky.h"
#include "ipm/solvers.h"
#include "lplb/ipm/rule.h"

namespace lplb::ipm {
namespace {

// Holds the scratch for problems of one shape.
template <class T>
class CpuSolver {
 public:
  CpuSolver(int nc, int nv)
      : nc_(nc),
        nv_(nv),
        columns_(nv * nc),
        normal_(nc * nc),
        y_(nc),
        row_sums_(nc),
        x_(nv),
        next_(nv),
        step_(nv),
        cholesky_(nc) {}

  void solve(const Problem<T>& problem) {
    load(problem);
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
  T* column(int j) { return columns_.data() + j * nc_; }

  void load(const Problem<T>& problem) {
    for (int j = 0; j < nv_; ++j)
      for (int i = 0; i < nc_; ++i) column(j)[i] = problem.a[i * nv_ + j];
  }

  void find_step(const Problem<T>& problem, bool refine) {
    std::fill(normal_.begin(), normal_.end(), T(0));
    for (int j = 0; j < nv_; ++j) {
      const T *values = column(j), weight = x_[j] * x_[j];
      for (int i = 0; i < nc_; ++i)
        if (values[i] != 0)
          dense::add_scaled(&normal_[i * nc_ + i], values + i, weight * values[i], nc_ - i);
    }
    for (int i = 0; i < nc_; ++i) normal_[i * nc_ + i] += kRidge<T>;
    cholesky_.factor(normal_.data());

    std::copy_n(problem.c, nv_, step_.begin());
    project(problem, step_.data());
    if (refine) project(problem, step_.data());
    for (int j = 0; j < nv_; ++j) step_[j] *= x_[j];
  }

  // cost -= A^T y, where (A X^2 A^T + ridge) y = A X^2 cost.
  void project(const Problem<T>& problem, T* cost) {
    std::fill(y_.begin(), y_.end(), T(0));
    for (int j = 0; j < nv_; ++j)
      dense::add_scaled(y_.data(), column(j), x_[j] * x_[j] * cost[j], nc_);
    cholesky_.substitute(normal_.data(), y_.data());
    for (int i = 0; i < nc_; ++i) dense::add_scaled(cost, problem.a + i * nv_, -y_[i], nv_);
  }

  // Of next_, as Verdict::of takes it.
  T residual(const Problem<T>& problem) {
    constexpr T kRuledOut = std::numeric_limits<T>::infinity();
    std::fill(row_sums_.begin(), row_sums_.end(), T(0));
    for (int j = 0; j < nv_; ++j) {
      if (!is_admissible(next_[j], j == nv_ - 1)) return kRuledOut;
      dense::add_scaled(row_sums_.data(), column(j), next_[j], nc_);
    }
    T largest = 0;
    for (int i = 0; i < nc_; ++i) {
      const T miss = std::abs(row_sums_[i] - problem.b[i]);
      if (std::isnan(miss)) return kRuledOut;
      largest = std::max(largest, miss);
    }
    return largest;
  }

  const int nc_, nv_;
  std::vector<T> columns_, normal_, y_, row_sums_, x_, next_, step_;
  dense::CpuCholesky<T> cholesky_;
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
