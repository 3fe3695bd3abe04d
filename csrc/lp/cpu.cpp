#include "lp/cpu.h"

#include <torch/csrc/stable/ops.h>

#include "common/owned.h"
#include "common/serial_team.h"
#include "dense/normal_equations.h"
#include "lplb/lp/solver.h"

namespace lplb::lp {

template <class T>
void solve_on_cpu(const Batch<T>& batch) {
  torch::stable::parallel_for(0, batch.count, 1, [&](int64_t begin, int64_t end) {
    const SerialTeam team;
    const int rows = batch.rows();
    dense::CpuNormalEquations<T> normal(rows, batch.columns);
    Owned<State<T>> state(rows, batch.columns);
    for (int64_t index = begin; index < end; ++index)
      Solver(team, normal, state.arrays, batch, index).solve();
  });
}

template void solve_on_cpu(const Batch<float>&);
template void solve_on_cpu(const Batch<double>&);

}  // namespace lplb::lp
