#include "lplb/lp/kernel.cuh"

namespace lplb::lp {

template Workspace workspace_for(const Batch<float>&, const Device&);
template cudaError_t launch(const Batch<float>&, Workspace, const Device&, cudaStream_t);

}  // namespace lplb::lp
