#include "lp/cpu.h"

#include <torch/csrc/stable/ops.h>

#include "common/owned.h"
#include "common/serial_team.h"
#include "dense/normal_equations.h"
#include "lplb/lp/solver.h"

namespace lplb::lp {

template <class T>
void solve_on_cpu(const Batch<T>& batch) {
  using Normal = dense::CpuNormalEquations<T>;
  torch::stable::parallel_for(0, batch.programs.count, 1, [&](int64_t begin, int64_t end) {
    const SerialTeam team;
    const int nc = batch.programs.first.nc, nv = batch.programs.first.nv;
    Normal normal(nc, nv);
    Owned<State<T>> state(nc, nv);
    Solver<T, SerialTeam, Normal> solver(team, normal, state.arrays, batch);
    for (int64_t index = begin; index < end; ++index) solver.solve(index);
  });
}

template void solve_on_cpu(const Batch<float>&);
template void solve_on_cpu(const Batch<double>&);

}  // namespace lplb::lp
