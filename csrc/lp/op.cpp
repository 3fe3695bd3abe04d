// Checks, allocation and registration of linprog, and of solve_lp as its case with equations alone.
// src/lplb_ext/lp/ops.py has the schemas.
#include <torch/csrc/stable/library.h>

#include <tuple>

#include "common/cuda_scope.h"
#include "common/lp_inputs.h"
#include "lp/cpu.h"
#include "lplb/lp/launch.h"

namespace lplb::lp {
namespace {

struct Options {
  Options(const Checks& checks, const Tensor& c, std::optional<double> tol, int64_t max_iters,
          std::optional<double> mu = {})
      : tolerance(tol.value_or(c.scalar_type() == ScalarType::Float ? 1e-4 : 1e-8)),
        smoothing(mu.value_or(0)),
        max_iterations(max_iters) {
    if (!(0 < tolerance && tolerance < 1))
      checks.fail("tol is ", tolerance, ", but needs to be above 0 and below 1");
    if (mu && !(0 < float(*mu) && isfinite(float(*mu))))
      checks.fail("smoothing is ", *mu, ", but needs to be above 0 and finite");
    checks.in_range("max_iters", max_iters, 0, kMaxIterations);
  }

  double tolerance, smoothing;
  int max_iterations;
};

// What every program gets.
struct Results {
  Results(const Tensor& c, const BatchShape& shape)
      : x(allocate(c, shape.followed_by({c.size(c.dim() - 1)}), c.scalar_type())),
        objective(allocate(c, shape.followed_by({}), c.scalar_type())),
        status(allocate(c, objective.sizes(), ScalarType::Int)),
        iterations(allocate(c, objective.sizes(), ScalarType::Int)) {}

  Tensor x, objective, status, iterations;
};

template <class T>
PerProgram<T> written(const Tensor& result) {
  return {write<T>(result), result.size(result.dim() - 1)};
}

// `batch` has the programs, and the marginals that are wanted.
template <class T>
void solve(const Checks& checks, Batch<T> batch, const Options& options, const Results& results) {
  batch.x = written<T>(results.x), batch.objective = write<T>(results.objective);
  batch.status = write<int32_t>(results.status),
  batch.iterations = write<int32_t>(results.iterations);
  batch.tolerance = options.tolerance, batch.smoothing = options.smoothing;
  batch.max_iterations = options.max_iterations;
  if (!results.x.is_cuda()) return solve_on_cpu(batch);
  const CudaScope cuda(checks, results.x);
  Workspace workspace = workspace_for(batch, cuda.device());
  const auto memory = allocate(results.x, workspace);
  cuda.check(launch(batch, workspace, cuda.device(), cuda.stream()));
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> solve_lp(Tensor a, Tensor b, Tensor c,
                                                            std::optional<double> tol,
                                                            int64_t max_iters) {
  constexpr Checks kChecks("solve_lp");
  const LpInputs inputs(kChecks, a, b, c, {ScalarType::Float, ScalarType::Double}, 0);
  const Options options(kChecks, c, tol, max_iters);
  const Results results(c, inputs.shape());
  Tensor y = inputs.allocate({inputs.nc()});
  inputs.run([&]<class T>(const Programs<T>& programs) {
    const Program<T>& first = programs.first;
    const Rows<T> equations{
        first.nc, {first.a, programs.a_stride}, {first.b, programs.b_stride}, written<T>(y)};
    solve<T>(kChecks, {programs.count, first.nv, {first.c, programs.c_stride}, {}, equations},
             options, results);
  });
  return {results.x, y, results.objective, results.status, results.iterations};
}

// Returns their number.
int checked_rows(const Checks& checks, Argument a, Argument b, int64_t columns) {
  checks.min_dims(a, 2, "(..., rows, n)");
  checks.last_size(a, columns, "one column for each entry of c");
  const int64_t rows = a.tensor.size(a.tensor.dim() - 2);
  checks.last_size(b, rows, "one value for each row of its matrix");
  return min<int64_t>(rows, 1 << 29);
}

auto linprog(Tensor c, Tensor a_ub, Tensor b_ub, Tensor a_eq, Tensor b_eq, Tensor lower,
             Tensor upper, std::optional<double> tol, int64_t max_iters,
             std::optional<double> smoothing) {
  constexpr Checks kChecks("linprog");
  const Operand costs{{"c", c}, 1}, lows{{"lower", lower}, 1}, highs{{"upper", upper}, 1};
  const Operand matrices[] = {{{"A_ub", a_ub}, 2}, {{"A_eq", a_eq}, 2}};
  const Operand sides[] = {{{"b_ub", b_ub}, 1}, {{"b_eq", b_eq}, 1}};
  const auto operands = {costs, matrices[0], sides[0], matrices[1], sides[1], lows, highs};
  kChecks.dtype(costs.argument, {ScalarType::Float, ScalarType::Double});
  for (const Operand& operand : operands) {
    kChecks.same_device(operand.argument, costs.argument);
    kChecks.same_dtype(operand.argument, costs.argument);
  }
  kChecks.min_dims(costs.argument, 1, "(..., n)");
  const int64_t n = c.size(c.dim() - 1);
  kChecks.in_range("n, the size of c,", n, 1, kMaxColumns);
  const int rows[] = {checked_rows(kChecks, matrices[0].argument, sides[0].argument, n),
                      checked_rows(kChecks, matrices[1].argument, sides[1].argument, n)};
  kChecks.in_range("the number of rows in A_ub and A_eq", rows[0] + rows[1], 0, kMaxRows);
  for (const Operand& bounds : {lows, highs})
    kChecks.last_size(bounds.argument, n, "one bound for each entry of c");
  const Options options(kChecks, c, tol, max_iters, smoothing);

  const BatchShape shape(kChecks, operands);
  const Results results(c, shape);
  const auto marginals = [&](int64_t size) {
    return allocate(c, shape.followed_by({size}), c.scalar_type());
  };
  Tensor of_rows[] = {marginals(rows[0]), marginals(rows[1])}, of_lower = marginals(n),
         of_upper = marginals(n);
  if (shape.count())
    visit_real_type(c, [&]<class T>() {
      std::vector<Tensor> copies;  // to keep them alive
      const auto given = [&](const Operand& operand) -> PerProgram<const T> {
        if (!operand.argument.tensor.numel()) return {};
        const FlatOperand flat = shape.flatten(operand);
        return {read<T>(copies.emplace_back(flat.tensor)), flat.stride};
      };
      const auto rows_of = [&](int kind) -> Rows<T> {
        return {rows[kind], given(matrices[kind]), given(sides[kind]), written<T>(of_rows[kind])};
      };
      solve<T>(kChecks,
               {shape.count(),
                int(n),
                given(costs),
                rows_of(0),
                rows_of(1),
                {given(lows), written<T>(of_lower)},
                {given(highs), written<T>(of_upper)}},
               options, results);
    });
  return std::tuple(results.x, results.objective, results.status, results.iterations, of_rows[0],
                    of_rows[1], of_lower, of_upper);
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("solve_lp", TORCH_BOX(&solve_lp));
  library.impl("linprog", TORCH_BOX(&linprog));
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(lplb, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(lplb, CUDA, library) { implement(library); }

}  // namespace lplb::lp
