// What a launch needs from torch: the right device and its current stream.
#pragma once

#include <cuda_runtime_api.h>
#include <torch/csrc/stable/accelerator.h>

#include "common/checks.h"

namespace lplb {

// Makes a tensor's device the current one while it lives.
class CudaScope {
 public:
  CudaScope(const Checks& checks, const Tensor& tensor);

  cudaStream_t stream() const;
  int multiprocessors() const;

  // Raises an error that names the GPU.
  void check(cudaError_t error) const;

 private:
  const Checks& checks_;
  const int device_;
  torch::stable::accelerator::DeviceGuard guard_;
};

}  // namespace lplb
