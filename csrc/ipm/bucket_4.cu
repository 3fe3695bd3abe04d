#include "lplb/ipm/bucket_kernel.cuh"

template cudaError_t lplb::ipm::launch_bucket<4>(const Batch<float>&, const Device&, cudaStream_t);
