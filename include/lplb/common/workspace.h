// Where a kernel's blocks keep arrays that may be too large for shared memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "lplb/common/arena.h"

namespace lplb {

constexpr int kMaxSharedBytes = 227 * 1024;  // what sm_90 gives a block

// With `bytes` of 0, everything fits shared memory. Else each block needs that much global memory,
// and there are only as many blocks as run at once.
struct Workspace {
  int64_t bytes, blocks;
  char* memory = nullptr;  // the caller allocates it
};

// The bytes that must be in shared memory, and those that go there if they fit.
struct Footprint {
  int small, large;

  bool fits() const { return small + large <= kMaxSharedBytes; }
  size_t shared_bytes() const { return fits() ? small + large : small; }

  Workspace workspace(int64_t jobs, int multiprocessors) const {
    return fits() ? Workspace{0, jobs} : Workspace{large, least<int64_t>(jobs, multiprocessors)};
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
