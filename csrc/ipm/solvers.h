// solve_ipm on each device, once the arguments are checked and the results allocated.
#pragma once

#include "common/checks.h"
#include "lplb/ipm/problem.h"

namespace lplb::ipm {

template <class T>
void solve_on_cpu(const Batch<T>& batch);

// Runs on the device of `beside`.
void solve_on_cuda(const Checks& checks, const Batch<float>& batch, const Tensor& beside);

}  // namespace lplb::ipm
