// Products of matrices whose columns are read four entries at a time.
#pragma once

#include "lplb/common/matrix_view.h"
#include "lplb/common/reduce.cuh"

namespace lplb::dense {

// Neighbours in a column, aligned for one load.
template <class T, int kCount = 4>
struct alignas(kCount * sizeof(T) < 16 ? kCount * sizeof(T) : 16) Run {
  T of[kCount];

  __device__ __forceinline__ static Run& at(const T& first) {
    return reinterpret_cast<Run&>(const_cast<T&>(first));
  }
};

// A column's stride for quads. With an odd number of them, a row is spread over the banks too.
// With ceil_div(), which is unsigned inside, the product's loop gets fewer loads in flight.
LPLB_HOST_DEVICE constexpr int quad_stride(int rows) { return 4 * ((rows + 3) / 4 | 1); }

// A thread takes 4 x kWidth entries at a time, and a warp 32 x 4 kWidth. So the results reach a
// little above the diagonal, and up to a multiple of 4 rows.
template <class T, int kWidth = 4>
struct QuadProduct {
  // The lower triangle of m diag(weight) m^T, added to `start(i, j)`, which is a quad. `warp`
  // counts through all blocks that share the work, and no sum depends on how many those are.
  template <class Weight, class Start>
  __device__ __forceinline__ static void lower(MatrixView<T> result, MatrixView<T> m, int rows,
                                               int depth, int warp, int warps, Weight weight,
                                               Start start) {
    int job = warp;
#pragma unroll 1
    for (int i0 = 0; i0 < rows; i0 += 32) {
      const int jobs = ceil_div(min(i0 + 32, rows), 4 * kWidth);
#pragma unroll 1
      for (; job < jobs; job += warps) {
        const int row = i0 + lane_id() % 8 * 4, column = kWidth * (4 * job + lane_id() / 8);
        if (row >= rows || column > row + 3) continue;
        Run<T> before[kWidth], sums[kWidth] = {};
#pragma unroll
        for (int j = 0; j < kWidth; ++j) before[j] = start(row, column + j);
#pragma unroll 8
        for (int k = 0; k < depth; ++k) {
          const auto left = Run<T>::at(m(row, k));
          const auto right = Run<T, kWidth>::at(m(column, k));
#pragma unroll
          for (int e = 0; e < 4 * kWidth; ++e)
            sums[e / 4].of[e % 4] += left.of[e % 4] * weight(k, right.of[e / 4]);
        }
#pragma unroll
        for (int j = 0; j < kWidth; ++j) {
#pragma unroll
          for (int i = 0; i < 4; ++i) sums[j].of[i] += before[j].of[i];
          Run<T>::at(result(row, column + j)) = sums[j];
        }
      }
      job -= jobs;
    }
  }
};

}  // namespace lplb::dense
