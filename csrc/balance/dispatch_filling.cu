#include "lplb/balance/dispatch_kernel.cuh"

template cudaError_t lplb::balance::launch_dispatch<true>(const DispatchArguments&, const Device&,
                                                          cudaStream_t);
