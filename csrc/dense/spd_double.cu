#include "lplb/dense/spd_kernel.cuh"

namespace lplb::dense {

template Workspace workspace_for(const SpdSystems<double>&, const Device&);
template cudaError_t launch(const SpdSystems<double>&, Workspace, const Device&, cudaStream_t);

}  // namespace lplb::dense
