// Checks, allocation and registration of solve_ipm's ops. src/lplb_ext/ipm/ops.py has the schemas.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <tuple>
#include <type_traits>

#include "common/lp_inputs.h"
#include "ipm/solvers.h"
#include "lplb/ipm/buckets.h"

namespace lplb::ipm {
namespace {

constexpr Checks kChecks("solve_ipm");

LpInputs checked(const Tensor& a, const Tensor& b, const Tensor& c, int64_t iterations) {
  LpInputs inputs = a.is_cuda()
                        ? LpInputs(kChecks, a, b, c, {ScalarType::Float})
                        : LpInputs(kChecks, a, b, c, {ScalarType::Float, ScalarType::Double});
  kChecks.in_range("num_iters", iterations, 0, kMaxIterations);
  return inputs;
}

// `x` is contiguous. `accepted` may be null.
void run(const LpInputs& inputs, int iterations, const Tensor& x, bool* accepted) {
  inputs.run([&]<class T>(const Programs<T>& programs) {
    const Batch<T> batch{programs, write<T>(x), accepted, iterations};
    if constexpr (std::is_same_v<T, float>) {
      if (x.is_cuda()) return solve_on_cuda(kChecks, batch, x);
    }
    solve_on_cpu(batch);
  });
}

Tensor solve_ipm(Tensor a, Tensor b, Tensor c, int64_t iterations) {
  const LpInputs inputs = checked(a, b, c, iterations);
  Tensor x = inputs.allocate({inputs.nv()});
  run(inputs, iterations, x, nullptr);
  return x;
}

std::tuple<Tensor, Tensor> solve_ipm_ex(Tensor a, Tensor b, Tensor c, int64_t iterations) {
  const LpInputs inputs = checked(a, b, c, iterations);
  Tensor x = inputs.allocate({inputs.nv()}), accepted = inputs.allocate({}, ScalarType::Bool);
  run(inputs, iterations, x, write<bool>(accepted));
  return {x, accepted};
}

void solve_ipm_into(Tensor a, Tensor b, Tensor c, int64_t iterations, Tensor result) {
  const LpInputs inputs = checked(a, b, c, iterations);
  kChecks.same_device({"result", result}, {"A", a});
  kChecks.same_dtype({"result", result}, {"A", a});
  kChecks.shape({"result", result}, inputs.sizes({inputs.nv()}));
  if (result.is_contiguous() && !may_overlap(result, a) && !may_overlap(result, b) &&
      !may_overlap(result, c))
    return run(inputs, iterations, result, nullptr);
  const Tensor x = inputs.allocate({inputs.nv()});
  run(inputs, iterations, x, nullptr);
  torch::stable::copy_(result, x);
}

// NC and NV of each bucket in turn.
std::vector<int64_t> ipm_buckets() {
  std::vector<int64_t> sizes;
  for (const Bucket bucket : kBuckets) sizes.insert(sizes.end(), {bucket.nc, bucket.nv});
  return sizes;
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("solve_ipm", TORCH_BOX(&solve_ipm));
  library.impl("solve_ipm_ex", TORCH_BOX(&solve_ipm_ex));
  library.impl("_solve_ipm_into", TORCH_BOX(&solve_ipm_into));
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(lplb, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(lplb, CUDA, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(lplb, CompositeExplicitAutograd, library) {
  library.impl("_ipm_buckets", TORCH_BOX(&ipm_buckets));
}

}  // namespace lplb::ipm
