#include "lplb/dense/spd_kernel.cuh"

namespace lplb::dense {

template Workspace workspace_for(const SpdSystems<float>&, int);
template cudaError_t launch(const SpdSystems<float>&, Workspace, cudaStream_t);

}  // namespace lplb::dense
