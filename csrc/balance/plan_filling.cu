#include "lplb/balance/plan_kernel.cuh"

template cudaError_t lplb::balance::launch_plan<true>(const PlanArguments&, const Device&,
                                                      cudaStream_t);
