#include "lplb/dense/spd_kernel.cuh"

namespace lplb::dense {

template Workspace workspace_for(const SpdSystems<double>&, int);
template cudaError_t launch(const SpdSystems<double>&, Workspace, cudaStream_t);

}  // namespace lplb::dense
