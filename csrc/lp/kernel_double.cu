#include "lplb/lp/kernel.cuh"

namespace lplb::lp {

template Workspace workspace_for(const Batch<double>&, const Device&);
template cudaError_t launch(const Batch<double>&, Workspace, const Device&, cudaStream_t);

}  // namespace lplb::lp
