#include "lplb/dense/spd_kernel.cuh"

namespace lplb::dense {

template Workspace workspace_for(const SpdSystems<float>&, const Device&);
template cudaError_t launch(const SpdSystems<float>&, Workspace, const Device&, cudaStream_t);

}  // namespace lplb::dense
