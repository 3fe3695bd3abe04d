// When an elimination gives up on a pivot.
#pragma once

#include <cmath>
#include <limits>

#include "lplb/common/math.h"

namespace lplb::dense {

// A pivot at or below this part of its original diagonal is rounding noise: its row depends on the
// earlier ones. It is dropped, and its unknown is 0. Dividing by it would ruin the other unknowns.
template <class T>
inline constexpr T kPivotTolerance = std::numeric_limits<T>::epsilon();

// One over the pivot's root, or 0 if the pivot is dropped.
template <class T>
LPLB_HOST_DEVICE T inverse_root_of(T pivot, T floor) {
#ifdef __CUDA_ARCH__
  T root;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(root) : "f"(pivot));
  return pivot > floor ? root : 0;
#else
  return pivot > floor ? 1 / std::sqrt(pivot) : 0;
#endif
}

}  // namespace lplb::dense
