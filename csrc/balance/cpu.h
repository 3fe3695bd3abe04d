// The balancer on the CPU.
#pragma once

#include "lplb/balance/inputs.h"

namespace lplb::balance {

// `tables` is zeroed memory. `phy2log` has -1 for an empty slot, and gives every expert a slot.
void build_tables(const int64_t* phy2log, const Tables& tables);

void run_on_cpu(const CountArguments& arguments);
void run_on_cpu(const PlanArguments& arguments);
void run_on_cpu(const DispatchArguments& arguments);

}  // namespace lplb::balance
