// solve_lp on the CPU, for float and double: one thread a program.
#pragma once

#include "lplb/lp/problem.h"

namespace lplb::lp {

template <class T>
void solve_on_cpu(const Batch<T>& batch);

}  // namespace lplb::lp
