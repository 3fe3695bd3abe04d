// Allocation, and what is known of a tensor's memory.
#pragma once

#include "common/checks.h"

namespace lplb {

// Contiguous, on the device of `beside`.
Tensor allocate(const Tensor& beside, Sizes sizes, ScalarType dtype);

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

}  // namespace lplb
