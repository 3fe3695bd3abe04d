// What the launchers know of a GPU. They take its limits from here, and from nowhere else.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <vector>

namespace lplb {

constexpr int kMaxDevices = 128;      // torch's device index is a signed byte
constexpr int kMaxClusterBlocks = 8;  // what every GPU with clusters takes

// A launcher returns this, and starts nothing, if a block would need more shared memory.
constexpr cudaError_t kTooLittleShared = cudaErrorLaunchOutOfResources;

// The last two need code that was compiled for sm_90 or newer, as well as such a GPU.
struct Device {
  int index;
  int multiprocessors;
  int shared_bytes;        // that a launch may ask for, for each block
  int cluster_blocks;      // the most in one cluster; 1 without clusters
  bool overlaps_launches;  // by programmatic dependent launch

  bool fits(int64_t bytes) const { return bytes <= shared_bytes; }
};

// For the current device, whose index this must be. The variable LPLB_SHARED_KIB lowers
// `shared_bytes`, so that a test can take the paths of a smaller GPU.
cudaError_t find_device(int index, Device& device);

// What the kernels were compiled for, such as 90 for sm_90.
std::vector<int64_t> compiled_architectures();

}  // namespace lplb
