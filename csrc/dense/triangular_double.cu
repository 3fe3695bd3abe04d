#include "lplb/dense/triangular_kernel.cuh"

template cudaError_t lplb::dense::launch(const TriangularSystems<double>&, const Device&,
                                         cudaStream_t);
