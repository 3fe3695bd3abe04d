// The balancer on the CPU.
#pragma once

#include "lplb/balance/inputs.h"

namespace lplb::balance {

void run_on_cpu(const CountArguments& arguments);
void run_on_cpu(const PlanArguments& arguments);
void run_on_cpu(const DispatchArguments& arguments);

}  // namespace lplb::balance
