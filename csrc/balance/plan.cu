#include "lplb/balance/plan_kernel.cuh"

template cudaError_t lplb::balance::launch_plan<false>(const PlanArguments&, const Device&,
                                                       cudaStream_t);
