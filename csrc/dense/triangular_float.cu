#include "lplb/dense/triangular_kernel.cuh"

template cudaError_t lplb::dense::launch(const TriangularSystems<float>&, const Device&,
                                         cudaStream_t);
