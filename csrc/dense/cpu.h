// The batched dense solves on the CPU, for float and double.
#pragma once

#include "lplb/dense/systems.h"

namespace lplb::dense {

template <class T>
void solve_on_cpu(const TriangularSystems<T>& systems);

template <class T>
void solve_on_cpu(const SpdSystems<T>& systems);

}  // namespace lplb::dense
