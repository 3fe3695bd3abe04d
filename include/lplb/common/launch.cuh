// Launching a kernel whose shared memory is one struct.
#pragma once

#include <cuda_runtime.h>

#include <atomic>

namespace lplb {

constexpr int kMaxSharedBytes = 227 * 1024;  // what sm_90 gives a block

template <class Shared>
__device__ __forceinline__ Shared& shared_memory() {
  static_assert(sizeof(Shared) <= kMaxSharedBytes);
  extern __shared__ float4 dynamic_shared[];
  return *reinterpret_cast<Shared*>(dynamic_shared);
}

// The first launch on each device lifts the kernel's limit on shared memory.
template <auto kKernel, class Params>
cudaError_t launch(unsigned blocks, int threads, size_t shared_bytes, cudaStream_t stream,
                   Params params) {
  constexpr int kMaxDevices = 128;  // torch's device index is a signed byte
  static std::atomic<bool> configured[kMaxDevices];
  int device;
  if (const cudaError_t error = cudaGetDevice(&device)) return error;
  if (!configured[device].load(std::memory_order_acquire)) {
    if (const cudaError_t error = cudaFuncSetAttribute(
            kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes))
      return error;
    configured[device].store(true, std::memory_order_release);
  }
  void* arguments[] = {&params};
  return cudaLaunchKernel(kKernel, blocks, threads, arguments, shared_bytes, stream);
}

}  // namespace lplb
