// Products of matrices that are stored column by column, with no scratch and any number of warps.
#pragma once

#include "lplb/common/reduce.cuh"

namespace lplb::dense {

template <class T>
struct RegisterProduct {
  // As TiledProduct::lower(). A warp takes 32 x 16 entries at a time, and a thread 4 x 4 of them.
  template <class Left, class Right, class Store>
  __device__ __forceinline__ void lower(int rows, int depth, Left left, Right right,
                                        Store store) const {
    int job = warp_id();
#pragma unroll 1
    for (int i0 = 0; i0 < rows; i0 += 32) {
      const int jobs = (min(i0 + 32, rows) + 15) / 16;
#pragma unroll 1
      for (; job < jobs; job += blockDim.x / 32) {
        const auto row = [&](int r) { return i0 + lane_id() % 8 + 8 * r; };
        const auto column = [&](int r) { return 16 * job + lane_id() / 8 + 4 * r; };
        T sums[4][4] = {};
#pragma unroll 4
        for (int k = 0; k < depth; ++k) {
          T lefts[4], rights[4];
#pragma unroll
          for (int r = 0; r < 4; ++r)
            lefts[r] = left(min(row(r), rows - 1), k),
            rights[r] = right(min(column(r), rows - 1), k);
#pragma unroll
          for (int e = 0; e < 16; ++e) sums[e / 4][e % 4] += lefts[e / 4] * rights[e % 4];
        }
#pragma unroll
        for (int e = 0; e < 16; ++e)
          if (const int i = row(e / 4), j = column(e % 4); j <= i && i < rows)
            store(i, j, sums[e / 4][e % 4]);
      }
      job -= jobs;
    }
    __syncthreads();
  }
};

}  // namespace lplb::dense
