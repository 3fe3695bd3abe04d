// Picks solve_ipm's kernel.
#include <algorithm>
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
  for (size_t i = 0; i < kBuckets.size(); ++i)
    if (nc <= kBuckets[i].nc && nv <= kBuckets[i].nv)
      return cuda.check(kLaunchers[i](batch, cuda.stream()));

  const int64_t blocks = std::min<int64_t>(batch.count, cuda.multiprocessors());
  const Tensor workspace = allocate(beside, {blocks, tiled_workspace(nc)}, ScalarType::Float);
  cuda.check(launch_tiled(batch, blocks, write<float>(workspace), cuda.stream()));
}

}  // namespace lplb::ipm
