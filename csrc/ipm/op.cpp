// Checks, allocation and registration of solve_ipm's ops. src/lplb_ext/ipm/ops.py has the schemas.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <tuple>

#include "common/batch.h"
#include "common/tensors.h"
#include "ipm/solvers.h"
#include "lplb/ipm/buckets.h"

namespace lplb::ipm {
namespace {

constexpr Checks kChecks("solve_ipm");

// One call's checked inputs.
class Call {
 public:
  Call(const Tensor& a, const Tensor& b, const Tensor& c, int64_t iterations)
      : a_{{"A", a}, 2},
        b_{{"b", b}, 1},
        c_{{"c", c}, 1},
        iterations_(iterations),
        shape_(check()) {}

  std::vector<int64_t> x_sizes() const { return shape_.followed_by({nv_}); }
  Tensor allocate_x() const { return allocate(a(), x_sizes(), a().scalar_type()); }
  Tensor allocate_accepted() const {
    return allocate(a(), shape_.followed_by({}), ScalarType::Bool);
  }

  // `x` is contiguous. `accepted` may be null.
  void run(const Tensor& x, bool* accepted) const {
    if (shape_.count() == 0) return;
    const FlatOperand flat[] = {shape_.flatten(a_), shape_.flatten(b_), shape_.flatten(c_)};
    if (a().is_cuda())
      solve_on_cuda(kChecks, batch<float>(flat, x, accepted), x);
    else if (a().scalar_type() == ScalarType::Float)
      solve_on_cpu(batch<float>(flat, x, accepted));
    else
      solve_on_cpu(batch<double>(flat, x, accepted));
  }

 private:
  const Tensor& a() const { return a_.argument.tensor; }

  BatchShape check() {
    for (const Operand& vector : {b_, c_}) kChecks.same_device(vector.argument, a_.argument);
    if (a().is_cuda())
      kChecks.dtype(a_.argument, {ScalarType::Float});
    else
      kChecks.dtype(a_.argument, {ScalarType::Float, ScalarType::Double});
    for (const Operand& vector : {b_, c_}) kChecks.same_dtype(vector.argument, a_.argument);
    kChecks.min_dims(a_.argument, 2, "(..., NC, NV)");
    nc_ = a().size(a().dim() - 2), nv_ = a().size(a().dim() - 1);
    kChecks.in_range("NC, the number of rows of A,", nc_, 1, kMaxRows);
    kChecks.in_range("NV, the number of columns of A,", nv_, 1, kMaxColumns);
    kChecks.last_size(b_.argument, nc_, "one value for each row of A");
    kChecks.last_size(c_.argument, nv_, "one value for each column of A");
    kChecks.in_range("num_iters", iterations_, 0, kMaxIterations);
    return BatchShape(kChecks, {a_, b_, c_});
  }

  template <class T>
  Batch<T> batch(const FlatOperand (&flat)[3], const Tensor& x, bool* accepted) const {
    const auto& [a, b, c] = flat;
    return {{read<T>(a.tensor), read<T>(b.tensor), read<T>(c.tensor), write<T>(x), accepted,
             int(nc_), int(nv_), int(iterations_)},
            shape_.count(),
            a.stride,
            b.stride,
            c.stride};
  }

  const Operand a_, b_, c_;
  const int64_t iterations_;
  int64_t nc_, nv_;
  const BatchShape shape_;
};

Tensor solve_ipm(Tensor a, Tensor b, Tensor c, int64_t iterations) {
  const Call call(a, b, c, iterations);
  Tensor x = call.allocate_x();
  call.run(x, nullptr);
  return x;
}

std::tuple<Tensor, Tensor> solve_ipm_ex(Tensor a, Tensor b, Tensor c, int64_t iterations) {
  const Call call(a, b, c, iterations);
  Tensor x = call.allocate_x(), accepted = call.allocate_accepted();
  call.run(x, write<bool>(accepted));
  return {x, accepted};
}

void solve_ipm_into(Tensor a, Tensor b, Tensor c, int64_t iterations, Tensor result) {
  const Call call(a, b, c, iterations);
  kChecks.same_device({"result", result}, {"A", a});
  kChecks.same_dtype({"result", result}, {"A", a});
  kChecks.shape({"result", result}, call.x_sizes());
  if (result.is_contiguous() && !may_overlap(result, a) && !may_overlap(result, b) &&
      !may_overlap(result, c))
    return call.run(result, nullptr);
  const Tensor x = call.allocate_x();
  call.run(x, nullptr);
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
