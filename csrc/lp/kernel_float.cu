#include "lplb/lp/kernel.cuh"

namespace lplb::lp {

template Workspace workspace_for(const Batch<float>&, int);
template cudaError_t launch(const Batch<float>&, Workspace, int, cudaStream_t);

}  // namespace lplb::lp
