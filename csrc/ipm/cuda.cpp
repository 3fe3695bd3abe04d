// Picks solve_ipm's kernel.
#include <utility>

#include "common/cuda_scope.h"
#include "common/tensors.h"
#include "ipm/solvers.h"
#include "lplb/ipm/buckets.h"
#include "lplb/ipm/launch.h"

namespace lplb::ipm {
namespace {

template <size_t... kIndex>
constexpr auto bucket_launchers(std::index_sequence<kIndex...>) {
  return std::array{&launch_bucket<kIndex>...};
}

}  // namespace

void solve_on_cuda(const Checks& checks, const Batch<float>& batch, const Tensor& beside) {
  constexpr auto kLaunchers = bucket_launchers(std::make_index_sequence<kBuckets.size()>());
  const CudaScope cuda(checks, beside);
  const int nc = batch.first.nc, nv = batch.first.nv;
  const Device& device = cuda.device();
  for (size_t i = 0; i < kBuckets.size(); ++i) {
    if (nc > kBuckets[i].nc || nv > kBuckets[i].nv) continue;
    const cudaError_t error = kLaunchers[i](batch, device, cuda.stream());
    if (error != kTooLittleShared) return cuda.check(error);
  }

  Workspace workspace = large_workspace(batch, device);
  const auto memory = allocate(beside, workspace);
  cuda.check(launch_large(batch, workspace, device, cuda.stream()));
}

}  // namespace lplb::ipm
