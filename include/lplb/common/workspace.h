// Where a kernel's blocks keep arrays that may be too large for shared memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "lplb/common/arena.h"
#include "lplb/common/device.h"

namespace lplb {

// With `bytes` of 0, everything fits shared memory. Else each block needs that much global memory,
// and there are only as many blocks as run at once.
struct Workspace {
  int64_t bytes, blocks;
  char* memory = nullptr;  // the caller allocates it
};

// The bytes that must be in shared memory, and those that go there if they fit.
struct Footprint {
  int small, large;

  bool fits(const Device& device) const { return device.fits(small + large); }
  size_t shared_bytes(const Device& device) const { return fits(device) ? small + large : small; }

  Workspace workspace(int64_t jobs, const Device& device) const {
    return fits(device) ? Workspace{0, jobs} : in_global_memory(jobs, device);
  }
  Workspace in_global_memory(int64_t jobs, const Device& device) const {
    return {large, min<int64_t>(jobs, device.multiprocessors)};
  }
};

// For a class whose constructor takes an arena of each kind.
template <class Arrays, class... Sizes>
Footprint footprint_of(const Sizes&... sizes) {
  Arena small, large;
  [[maybe_unused]] const Arrays measured(small, large, sizes...);
  return {small.used(), large.used()};
}

}  // namespace lplb
