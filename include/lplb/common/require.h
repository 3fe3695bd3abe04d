// A check of values that only the device can see.
#pragma once

#include <stdexcept>

#include "lplb/common/math.h"

#ifdef __CUDA_ARCH__
extern "C" __device__ void __assertfail(const char* message, const char* file, unsigned line,
                                        const char* function, size_t char_size);
#endif

namespace lplb {

// The CPU throws. The GPU has a device-side assertion, as for one of torch's indices that is out of
// range: it prints the message, and every later call of CUDA fails.
LPLB_HOST_DEVICE void require(bool holds, const char* message) {
  if (holds) return;
#ifdef __CUDA_ARCH__
  __assertfail(message, "lplb-ext", 0, "", 1);
#else
  throw std::runtime_error(message);
#endif
}

}  // namespace lplb
