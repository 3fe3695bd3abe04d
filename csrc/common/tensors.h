// Allocation, and what is known of a tensor's memory.
#pragma once

#include <optional>

#include "common/checks.h"
#include "lplb/common/workspace.h"

namespace lplb {

// Contiguous, on the device of `beside`.
Tensor allocate(const Tensor& beside, Sizes sizes, ScalarType dtype);

// Sets its memory, if it needs any. The result owns that.
std::optional<Tensor> allocate(const Tensor& beside, Workspace& workspace);

// The tensor itself if it is contiguous, which saves a trip through the dispatcher. Else a copy.
Tensor packed(const Tensor& tensor);

// Whether the ranges of addresses that two tensors span have any in common.
bool may_overlap(const Tensor& a, const Tensor& b);

template <class T>
const T* read(const Tensor& tensor) {
  return static_cast<const T*>(tensor.const_data_ptr());
}

template <class T>
T* write(const Tensor& tensor) {
  return static_cast<T*>(tensor.mutable_data_ptr());
}

// Calls `visit<float>()` or `visit<double>()`, for a tensor that is one of the two.
template <class Visit>
void visit_real_type(const Tensor& tensor, Visit visit) {
  if (tensor.scalar_type() == ScalarType::Float) return visit.template operator()<float>();
  visit.template operator()<double>();
}

}  // namespace lplb
