#include <cstdlib>

#include "lplb/common/device.h"
#include "lplb/common/math.h"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#error "lplb-ext needs sm_80 or newer: take the older GPUs out of TORCH_CUDA_ARCH_LIST"
#endif

namespace lplb {
namespace {

constexpr int kStaticSharedBytes = 128;  // for the barriers of a build for racecheck

// Never launched. The driver picks the same build of it as of every other kernel.
__global__ void probe_kernel() {}

}  // namespace

cudaError_t find_device(int index, Device& device) {
  cudaFuncAttributes probe;
  int multiprocessors, shared_bytes;
  cudaError_t error = cudaFuncGetAttributes(&probe, probe_kernel);
  if (!error)
    error = cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, index);
  if (!error)
    error = cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, index);
  if (error) return error;
  if (const char* kib = std::getenv("LPLB_SHARED_KIB"))
    shared_bytes = 1024 * min(shared_bytes / 1024, std::atoi(kib));
  const bool from_hopper_on = probe.ptxVersion >= 90;
  device = {index, multiprocessors, shared_bytes - kStaticSharedBytes,
            from_hopper_on ? kMaxClusterBlocks : 1, from_hopper_on};
  return cudaSuccess;
}

std::vector<int64_t> compiled_architectures() {
  std::vector<int64_t> architectures{__CUDA_ARCH_LIST__};
  for (int64_t& architecture : architectures) architecture /= 10;
  return architectures;
}

}  // namespace lplb
