// Checks, allocation and registration of solve_lp. src/lplb_ext/lp/ops.py has the schema.
#include <torch/csrc/stable/library.h>

#include <tuple>

#include "common/cuda_scope.h"
#include "common/lp_inputs.h"
#include "lp/cpu.h"
#include "lplb/lp/launch.h"

namespace lplb::lp {
namespace {

constexpr Checks kChecks("solve_lp");

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> solve_lp(Tensor a, Tensor b, Tensor c,
                                                            std::optional<double> tol,
                                                            int64_t max_iters) {
  const LpInputs inputs(kChecks, a, b, c, {ScalarType::Float, ScalarType::Double});
  const double tolerance = tol.value_or(a.scalar_type() == ScalarType::Float ? 1e-4 : 1e-8);
  if (!(0 < tolerance && tolerance < 1))
    kChecks.fail("tol is ", tolerance, ", but needs to be above 0 and below 1");
  kChecks.in_range("max_iters", max_iters, 0, kMaxIterations);

  Tensor x = inputs.allocate({inputs.nv()}), y = inputs.allocate({inputs.nc()}),
         objective = inputs.allocate({});
  Tensor status = inputs.allocate({}, ScalarType::Int),
         iterations = inputs.allocate({}, ScalarType::Int);
  inputs.run([&]<class T>(const Programs<T>& programs) {
    const Results<T> results{write<T>(x), write<T>(y), write<T>(objective), write<int32_t>(status),
                             write<int32_t>(iterations)};
    const Batch<T> batch{programs, results, T(tolerance), int(max_iters)};
    if (!a.is_cuda()) return solve_on_cpu(batch);
    const CudaScope cuda(kChecks, a);
    Workspace workspace = workspace_for(batch, cuda.multiprocessors());
    const auto memory = allocate(a, workspace);
    cuda.check(launch(batch, workspace, cuda.stream()));
  });
  return {x, y, objective, status, iterations};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(lplb, CPU, library) { library.impl("solve_lp", TORCH_BOX(&solve_lp)); }
STABLE_TORCH_LIBRARY_IMPL(lplb, CUDA, library) { library.impl("solve_lp", TORCH_BOX(&solve_lp)); }

}  // namespace lplb::lp
