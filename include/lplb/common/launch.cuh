// Launching a kernel, and reaching its shared memory.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <cstdint>

#include "lplb/common/workspace.h"

namespace lplb {

constexpr int64_t kMaxBlocks = 0x7fffffff;

template <class Shared = char>
__device__ __forceinline__ Shared& shared_memory() {
  extern __shared__ float4 dynamic_shared[];
  // The shuffle keeps the address in a register. The compiler would otherwise derive it from a slow
  // special register again and again.
  const unsigned address =
      __shfl_sync(0xffffffffu, unsigned(__cvta_generic_to_shared(dynamic_shared)), 0);
  return *static_cast<Shared*>(__builtin_assume_aligned(__cvta_shared_to_generic(address), 16));
}

// A launch may begin before the stream's previous kernel has wholly ended. So every kernel calls
// this before it touches global memory. None may use __ldg, which needs memory that nothing writes
// during the kernel's whole life.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

// Lets the stream's next kernel start up. Its own wait still lasts until this one has ended.
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

struct Grid {
  int64_t blocks;
  int threads;
  size_t shared_bytes;
  int cluster_blocks = 1;
};

// The first launch on each device lifts the kernel's limit on shared memory.
template <auto kKernel, class Params>
cudaError_t launch(Grid grid, const Device& device, cudaStream_t stream, const Params& params) {
  static std::atomic<bool> configured[kMaxDevices];
  if (!device.fits(grid.shared_bytes)) return kTooLittleShared;
  if (!configured[device.index].load(std::memory_order_acquire)) {
    if (const cudaError_t error = cudaFuncSetAttribute(
            kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, device.shared_bytes))
      return error;
    configured[device.index].store(true, std::memory_order_release);
  }
  cudaLaunchAttribute attributes[] = {{.id = cudaLaunchAttributeProgrammaticStreamSerialization},
                                      {.id = cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = device.overlaps_launches;
  attributes[1].val.clusterDim = {unsigned(grid.cluster_blocks), 1, 1};
  const cudaLaunchConfig_t config{.gridDim = unsigned(grid.blocks),
                                  .blockDim = unsigned(grid.threads),
                                  .dynamicSmemBytes = grid.shared_bytes,
                                  .stream = stream,
                                  .attrs = attributes,
                                  .numAttrs = grid.cluster_blocks > 1 ? 2u : 1u};
  return cudaLaunchKernelEx(&config, kKernel, params);
}

// Every thread builds `Arrays(arena, arguments)` in shared memory, at the offsets given here.
template <class Arguments>
struct LaidOut {
  Arguments arguments;
  Offsets offsets;

  // On the host. Returns the bytes of shared memory.
  template <class Arrays>
  size_t lay_out() {
    Arena arena(offsets);
    [[maybe_unused]] const Arrays measured(arena, arguments);
    return arena.used();
  }

  template <class Arrays>
  __device__ __forceinline__ Arrays arrays() const {
    Arena arena(&shared_memory(), offsets);
    return Arrays(arena, arguments);
  }
};

}  // namespace lplb
