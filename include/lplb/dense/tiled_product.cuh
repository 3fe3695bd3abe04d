// Products of matrices too large for shared memory, tile by tile, on cuBLASDx.
#pragma once

#include <cublasdx.hpp>

#include "lplb/common/math.h"

namespace lplb::dense {

// Lives in shared memory. The first kMultipliers threads multiply one pair of slabs while the other
// threads fetch the next.
template <int kThreads>
class TiledProduct {
 public:
  // Calls `store(i, j, sum over k < depth of left(i, k) * right(j, k))` for j <= i < rows.
  // Every thread of the block calls. Ends with a barrier.
  template <class Left, class Right, class Store>
  __device__ __forceinline__ void lower(int rows, int depth, Left left, Right right, Store store) {
    const bool multiplies = threadIdx.x < kMultipliers;
    const auto partitioner = Gemm::get_partitioner();
    auto sums = partitioner.make_accumulator_fragment();
    int buffer = 0;
    for (int i0 = 0; i0 < rows; i0 += kTile) {
      for (int j0 = 0; j0 <= i0; j0 += kTile) {
        cublasdx::clear(sums);
        for (int k0 = 0; k0 < depth; k0 += kSlab, buffer ^= 1) {
          if (!multiplies) {
            const Fetched from_left = fetch(left, i0, rows, k0, depth);
            const Fetched from_right = fetch(right, j0, rows, k0, depth);
            stage(from_left, left_[buffer]);
            stage(from_right, right_[buffer]);
          }
          __syncthreads();
          if (multiplies)
            Gemm().execute(cublasdx::make_tensor(&left_[buffer][0][0], Gemm::get_layout_smem_a()),
                           cublasdx::make_tensor(&right_[buffer][0][0], Gemm::get_layout_smem_b()),
                           sums);
        }
        if (!multiplies) continue;
#pragma unroll
        for (int e = 0; e < cublasdx::size(sums); ++e) {
          const auto at = partitioner.map_fragment_index(e);
          const int i = i0 + cute::get<0>(at), j = j0 + cute::get<1>(at);
          if (i < rows && j <= i) store(i, j, sums(e));
        }
      }
    }
    __syncthreads();
  }

 private:
  static constexpr int kTile = 64, kSlab = 32, kStride = kSlab + 4, kMultipliers = 256;
  static constexpr int kFetchWarps = (kThreads - kMultipliers) / 32;
  static constexpr int kRowsPerWarp = ceil_div(kTile, kFetchWarps);
  static_assert(kSlab == 32, "a lane fetches one column of a slab");

  using Gemm = decltype(cublasdx::Size<kTile, kTile, kSlab>() + cublasdx::Precision<float>() +
                        cublasdx::Type<cublasdx::type::real>() +
                        cublasdx::Function<cublasdx::function::MM>() +
                        cublasdx::Arrangement<cublasdx::row_major, cublasdx::col_major>() +
                        cublasdx::LeadingDimension<kStride, kStride, kTile>() +
                        cublasdx::Alignment<16, 16, 16>() + cublasdx::Block() +
                        cublasdx::BlockDim<kMultipliers>() + cublasdx::SM<900>());

  struct Fetched {
    float values[kRowsPerWarp];
  };

  __device__ __forceinline__ static int slab_row(int r) {
    return (threadIdx.x - kMultipliers) / 32 + kFetchWarps * r;
  }

  template <class Source>
  __device__ __forceinline__ static Fetched fetch(Source source, int i0, int rows, int k0,
                                                  int depth) {
    Fetched fetched;
    const int k = k0 + threadIdx.x % 32;
#pragma unroll
    for (int r = 0; r < kRowsPerWarp; ++r) {
      // Clamped indices keep the loads free of branches, so that all are in flight at once.
      const float value = source(min(i0 + slab_row(r), rows - 1), min(k, depth - 1));
      fetched.values[r] = k < depth ? value : 0.f;
    }
    return fetched;
  }

  __device__ __forceinline__ static void stage(const Fetched& fetched,
                                               float (&slab)[kTile][kStride]) {
#pragma unroll
    for (int r = 0; r < kRowsPerWarp; ++r)
      if (slab_row(r) < kTile) slab[slab_row(r)][threadIdx.x % 32] = fetched.values[r];
  }

  alignas(16) float left_[2][kTile][kStride];
  alignas(16) float right_[2][kTile][kStride];
};

}  // namespace lplb::dense
