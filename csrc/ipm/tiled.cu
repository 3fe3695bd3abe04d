#include "lplb/ipm/tiled_kernel.cuh"

cudaError_t lplb::ipm::launch_tiled(const Batch<float>& batch, int blocks, float* workspace,
                                    cudaStream_t stream) {
  return launch<tiled_kernel<TiledLayout>>({blocks, TiledLayout::kThreads, sizeof(TiledLayout)},
                                           stream, TiledParams{batch, workspace});
}
