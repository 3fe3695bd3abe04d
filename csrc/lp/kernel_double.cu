#include "lplb/lp/kernel.cuh"

namespace lplb::lp {

template Workspace workspace_for(const Batch<double>&, int);
template cudaError_t launch(const Batch<double>&, Workspace, int, cudaStream_t);

}  // namespace lplb::lp
