#include "common/cuda_scope.h"

#include <dlfcn.h>

namespace lplb {
namespace {

using GetStream = AOTITorchError (*)(int32_t device, void** stream);

// Looked up at run time, so that the library also loads under a torch built without CUDA.
GetStream find_get_stream() {
  void* const library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  if (!library) return nullptr;
  return reinterpret_cast<GetStream>(dlsym(library, "aoti_torch_get_current_cuda_stream"));
}

}  // namespace

CudaScope::CudaScope(const Checks& checks, const Tensor& tensor)
    : checks_(checks), device_(tensor.get_device_index()), guard_(device_) {}

cudaStream_t CudaScope::stream() const {
  static const GetStream get_stream = find_get_stream();
  void* stream = nullptr;
  if (!get_stream || get_stream(device_, &stream) != AOTI_TORCH_SUCCESS)
    checks_.fail("torch gave no CUDA stream; a build of torch for NVIDIA GPUs is needed");
  return static_cast<cudaStream_t>(stream);
}

int CudaScope::multiprocessors() const {
  int count;
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device_));
  return count;
}

void CudaScope::check(cudaError_t error) const {
  if (error == cudaSuccess) return;
  cudaDeviceProp gpu;
  if (cudaGetDeviceProperties(&gpu, device_) != cudaSuccess)
    checks_.fail("cuda:", device_, " cannot be used: ", cudaGetErrorString(error));
  if (gpu.major < 9)
    checks_.fail("cuda:", device_, " is ", gpu.name, " (sm_", gpu.major, gpu.minor,
                 "), but the kernels need sm_90 (Hopper) or newer");
  checks_.fail("the kernel could not run on cuda:", device_, " (", gpu.name, ", ",
               gpu.sharedMemPerBlockOptin / 1024,
               " KiB of shared memory a block): ", cudaGetErrorString(error));
}

}  // namespace lplb
