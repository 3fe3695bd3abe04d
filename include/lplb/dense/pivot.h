// When an elimination gives up on a pivot.
#pragma once

#include <cmath>

#include "lplb/common/math.h"

namespace lplb::dense {

// A pivot at or below this part of its original diagonal is rounding noise: its row depends on the
// earlier ones. It is dropped, and its unknown is 0. Dividing by it would ruin the other unknowns.
template <class T>
inline constexpr T kPivotTolerance = kEpsilon<T>;

// One over the pivot's root, or 0 if the pivot is dropped.
template <class T>
LPLB_HOST_DEVICE T inverse_root_of(T pivot, T floor) {
#ifdef __CUDA_ARCH__
  T root = rsqrt(pivot);
  // float's is off by up to two units of the last place, which a Newton step removes.
  if constexpr (sizeof(T) == 4) root = fmaf(0.5f * root, fmaf(-pivot * root, root, 1.f), root);
#else
  const T root = 1 / std::sqrt(pivot);
#endif
  return pivot > floor && root > 0 ? root : 0;
}

}  // namespace lplb::dense
