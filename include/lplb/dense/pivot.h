// When an elimination gives up on a pivot.
#pragma once

#include <limits>

namespace lplb::dense {

// A pivot at or below this part of its original diagonal is rounding noise: its row depends on the
// earlier ones. It is dropped, and its unknown is 0. Dividing by it would ruin the other unknowns.
template <class T>
inline constexpr T kPivotTolerance = std::numeric_limits<T>::epsilon();

}  // namespace lplb::dense
