#include <algorithm>

#include "lplb/balance/dispatch_kernel.cuh"
#include "lplb/balance/launch.h"

namespace lplb::balance {
namespace {

constexpr int kRoundsForOneBlock = 4;  // of 32 picks a warp; up to this, a cluster saves nothing

}  // namespace

cudaError_t launch(const DispatchArguments& arguments, cudaStream_t stream) {
  LaidOut<DispatchParams> params{{arguments, kRoutingThreads / 32}};
  int& routing_warps = params.arguments.routing_warps;
  size_t bytes;
  while ((bytes = params.lay_out<BlockDispatcher>()) > kMaxSharedBytes && routing_warps > 1)
    --routing_warps;
  const int64_t rounds = ceil_div(arguments.picks.size(), 32 * routing_warps);
  const int blocks =
      rounds <= kRoundsForOneBlock ? 1 : std::min<int64_t>(rounds, kMaxClusterBlocks);
  params.arguments.stretch = 32 * ceil_div(rounds, blocks);
  if (blocks == 1 && rounds) routing_warps = ceil_div(arguments.picks.size(), 32 * rounds);
  return lplb::launch<dispatch_kernel<BlockDispatcher>>({blocks, kDispatchThreads, bytes, true},
                                                        stream, params);
}

}  // namespace lplb::balance
