// Copies a matrix by one block, with eight loads in flight a thread.
#pragma once

#include "lplb/common/reduce.cuh"

namespace lplb::dense {

// Ends with a barrier.
template <bool kLowerOnly, class From, class To>
__device__ __forceinline__ void copy_matrix(From from, To to, int rows, int columns) {
  for (int i0 = 8 * warp_id(); i0 < rows; i0 += blockDim.x / 4)
    for (int j = lane_id(); j < (kLowerOnly ? min(i0 + 8, columns) : columns); j += 32) {
      const auto wanted = [&](int r) { return i0 + r < rows && (!kLowerOnly || j <= i0 + r); };
      decltype(+to(0, 0)) values[8];
#pragma unroll
      for (int r = 0; r < 8; ++r) values[r] = wanted(r) ? from(i0 + r, j) : 0;
#pragma unroll
      for (int r = 0; r < 8; ++r)
        if (wanted(r)) to(i0 + r, j) = values[r];
    }
  __syncthreads();
}

}  // namespace lplb::dense
