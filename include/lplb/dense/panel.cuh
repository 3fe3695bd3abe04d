// One warp eliminates a few neighbouring columns of a symmetric matrix, in registers.
#pragma once

#include "lplb/common/reduce.cuh"
#include "lplb/dense/pivot.h"

namespace lplb::dense {

// A lane holds kRows rows of the panel. Pivot k is rows[0][k] of lane `first_lane + k`, and
// `diagonal` is that lane's diagonal entry before any elimination. Columns from kPivots on are
// right-hand sides. After pivot k, `emit(k, inverse_root, column)` gets the lane's entries of its
// column over the pivot's root, with 0 for the pivot's own row and for a dropped pivot.
//
// A pivot's column stands in for its row elsewhere, so the update must be v v^T, which rounds both
// triangles alike. With (column / pivot) * column they drift apart, and a dense matrix fails.
template <int kPivots, int kRows, int kWidth, class Emit>
__device__ __forceinline__ void eliminate_panel(float (&rows)[kRows][kWidth], float diagonal,
                                                int first_lane, Emit emit) {
  const float my_floor = kPivotTolerance<float> * diagonal;
  float pivot = __shfl_sync(kFullWarp, rows[0][0], first_lane);
#pragma unroll
  for (int k = 0; k < kPivots; ++k) {
    const int owner = first_lane + k;
    float inverse_root, pivot_row[kWidth], column[kRows];
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(inverse_root) : "f"(pivot));
    inverse_root = pivot > __shfl_sync(kFullWarp, my_floor, owner) ? inverse_root : 0.f;
#pragma unroll
    for (int j = k + 1; j < kWidth; ++j)
      pivot_row[j] = __shfl_sync(kFullWarp, rows[0][j], owner) * inverse_root;
    // Every lane works out the next pivot, so that its root need not wait for a shuffle.
    if (k + 1 < kPivots)
      pivot = fmaf(-pivot_row[k + 1], pivot_row[k + 1],
                   __shfl_sync(kFullWarp, rows[0][k + 1], owner + 1));
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      column[r] = (r == 0 && lane_id() == owner ? 0.f : rows[r][k]) * inverse_root;
#pragma unroll
      for (int j = k + 1; j < kWidth; ++j) rows[r][j] = fmaf(-column[r], pivot_row[j], rows[r][j]);
    }
    emit(k, inverse_root, column);
  }
}

}  // namespace lplb::dense
