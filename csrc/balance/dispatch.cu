#include <algorithm>

#include "lplb/balance/dispatch_kernel.cuh"
#include "lplb/balance/launch.h"

namespace lplb::balance {
namespace {

constexpr int kThreads = 1024;
constexpr int kRoundsForOneBlock = 3;  // of 32 picks a warp; up to this, a cluster saves nothing

}  // namespace

cudaError_t launch(const DispatchArguments& arguments, cudaStream_t stream) {
  DispatchParams params{arguments, kThreads / 32 - 1};
  while (bytes_of<BlockDispatcher>(params) > kMaxSharedBytes) --params.routing_warps;
  const int64_t rounds = ceil_div(arguments.picks.size(), 32 * params.routing_warps);
  const int blocks =
      rounds <= kRoundsForOneBlock ? 1 : std::min<int64_t>(rounds, kMaxClusterBlocks);
  params.stretch = 32 * ceil_div(rounds, blocks);
  return lplb::launch<dispatch_kernel<kThreads>>(
      {blocks, kThreads, bytes_of<BlockDispatcher>(params), true}, stream, params);
}

}  // namespace lplb::balance
