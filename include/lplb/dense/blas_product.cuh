// The lower triangle of start + M diag(w) M^T, a weighted symmetric rank-k update (SYRK), on
// cuBLASDx. It is for matrices in global memory, and is double-buffered through shared memory.
//
// The result is cut into square tiles, which are dealt to the blocks, and a tile into patches, one
// for each warp. For a tile, a block walks through M in slabs of kDepth columns. While the warps
// multiply one slab out of shared memory, the next is on its way into registers. Patches above the
// diagonal or past the last row are left out.
//
//   a tile on the diagonal,    0 . . .     Warps 10 to 15 only help to load. The busy warps have
//   and the warp that takes    1 4 . .     consecutive numbers, which spreads them evenly over the
//   each of 4 x 4 patches      2 5 7 .     four schedulers of a multiprocessor.
//                              3 6 8 9
//
// Invariant: one thread holds an entry from its start to its last term, and adds the terms in the
// order of M's columns. So no sum depends on how many blocks share the work.
#pragma once

#include <cublasdx.hpp>
#include <cuda/std/array>

#include "lplb/common/matrix_view.h"
#include "lplb/common/reduce.cuh"
#include "lplb/dense/run.cuh"

namespace lplb::dense {

// A piece is the consecutive entries of a column that one load of 16 bytes brings.
template <class T>
inline constexpr int kPieceSize = 16 / sizeof(T);
template <class T>
using Piece = Run<T, kPieceSize<T>>;

// The sums of one warp: kRows x kColumns, in registers. The block has at most kThreads threads.
//
// cuBLASDx has products for whole blocks only. But each warp reads its own operands, and there is
// no barrier inside. So we describe a product with a patch for each warp, in a layout that folds
// all those patches onto one, and each warp passes the addresses of its own. cuBLASDx computes the
// transpose, because that leaves each thread with whole pieces.
template <class T, int kThreads, int kRows, int kColumns, int kDepth>
class BlasPatch {
 public:
  // Adds left right^T. Both are aligned to 16 bytes, and have kDepth columns that lie kStride
  // apart. `left` has kRows rows, and `right` has kColumns. `on_right` is applied to each entry of
  // `right`.
  template <int kStride, class OnRight = cublasdx::identity>
  __device__ __forceinline__ void add(const T* left, const T* right, OnRight on_right = {}) {
    using cute::Int, cute::Layout, cute::Shape, cute::Stride;
    using Right = Layout<Shape<Int<kColumns>, Int<kDepth>>, Stride<Int<1>, Int<kStride>>>;
    using Left = Layout<Shape<Int<kDepth>, Shape<Int<kSpan>, Int<kWarps>, Int<kRows / kSpan>>>,
                        Stride<Int<kStride>, Stride<Int<1>, Int<0>, Int<kSpan>>>>;
    Blas().execute(cute::make_tensor(cute::make_smem_ptr(right), Right()),
                   cute::make_tensor(cute::make_smem_ptr(left), Left()), sums_, on_right,
                   cublasdx::identity());
  }

  // These two set the sums and store them, for the patch at (i0, j0) of a lower triangle with
  // `rows` rows. Both leave out the pieces that have no entry in that triangle.
  template <class Start>
  __device__ __forceinline__ void start_from(int i0, int j0, int rows, Start start) {
    for_each_piece([&](int i, int j, Piece<T>& piece) {
      piece = is_in_triangle(i0 + i, j0 + j, rows) ? start(i0 + i, j0 + j) : Piece<T>{};
    });
  }
  __device__ __forceinline__ void store(MatrixView<T> result, int i0, int j0, int rows) {
    for_each_piece([&](int i, int j, const Piece<T>& piece) {
      if (is_in_triangle(i0 + i, j0 + j, rows)) Piece<T>::at(result(i0 + i, j0 + j)) = piece;
    });
  }

 private:
  __device__ __forceinline__ static bool is_in_triangle(int i, int j, int rows) {
    return i < rows && j < rows && j < i + kPieceSize<T>;
  }

  // Calls `visit(i, j, piece)` for each of this thread's pieces, which it may change.
  template <class Visit>
  __device__ __forceinline__ void for_each_piece(Visit visit) {
    static_assert(place(31, kSums - 1).warp == 0 && place(32, 0).warp == 1,
                  "cuBLASDx must deal out the rows to the warps as add() assumes");
    const Place first = place(lane_id(), 0);
    cute::for_each(cute::make_int_sequence<kSums>(), [&](auto index) {
      constexpr Place offset = place(0, index());
      if constexpr (offset.row % kPieceSize<T> == 0) {
        constexpr auto at = piece_indices(offset);
        static_assert(at.back() > 0, "a thread must hold whole pieces");
        Piece<T> piece;
#pragma unroll
        for (int e = 0; e < kPieceSize<T>; ++e) piece.of[e] = sums_(at[e]);
        visit(first.row + offset.row, first.column + offset.column, piece);
#pragma unroll
        for (int e = 0; e < kPieceSize<T>; ++e) sums_(at[e]) = piece.of[e];
      }
    });
  }

  static constexpr bool kIsDouble = sizeof(T) == 8;
  static constexpr int kWarps = kThreads / kWarpSize, kSums = kRows * kColumns / kWarpSize;

  // Left to itself, cuBLASDx would spread each warp over the whole product, so we name the
  // instruction and its grid. On sm_90, the older 8 x 8 x 4 has half the rate of 16 x 8 x 4.
#if __CUDA_ARCH__ >= 900
  using Architecture = cublasdx::SM<900>;
  using DoubleMma = cute::SM90_16x8x4_F64F64F64F64_TN;
#else
  using Architecture = cublasdx::SM<800>;
  using DoubleMma = cute::SM80_8x8x4_F64F64F64F64_TN;
#endif
  // cuBLASDx deals the rows to the warps round-robin, in spans of kSpan. In float, a span has one
  // piece for each of the lanes that share a column.
  static constexpr int kSpan = kIsDouble ? 8 : kRows,
                       kLanesAcross = kWarpSize * kPieceSize<T> / kSpan;
  using Grid = cute::conditional_t<
      kIsDouble, cublasdx::experimental::Tile<DoubleMma, 1, kWarps>,
      cublasdx::experimental::Tile<cute::UniversalFMA<T>, kLanesAcross, kThreads / kLanesAcross>>;
  // Doubles are read one by one. For pairs, cuBLASDx would reorder the rows, and a piece would no
  // longer be in neighbouring registers.
  using Alignment = cublasdx::Alignment<kIsDouble ? 8 : 16, kIsDouble ? 8 : 16, 16>;

  using Blas = decltype(cublasdx::Size<kColumns, kRows * kWarps, kDepth>() +
                        cublasdx::Precision<T>() + cublasdx::Type<cublasdx::type::real>() +
                        cublasdx::Function<cublasdx::function::MM>() +
                        cublasdx::Arrangement<cublasdx::col_major, cublasdx::row_major,
                                              cublasdx::row_major>() +
                        Alignment() + Architecture() + Grid() + cublasdx::Block() +
                        cublasdx::BlockDim<kThreads>() + cublasdx::experimental::StaticBlockDim());
  using Partitioner = decltype(Blas::get_partitioner());

  // A partitioner cannot be asked at compile time, but the CuTe object in its type can.
  template <template <class...> class Outer, class First, class... Rest>
  static First first_argument(Outer<First, Rest...>*);
  using Mma = decltype(first_argument(static_cast<Partitioner*>(nullptr)));

  struct Place {
    int row, column, warp;
  };

  // The entry of a patch that a thread's sum number `index` is, and the warp whose patch that is.
  LPLB_HOST_DEVICE static constexpr Place place(int thread, int index) {
    using Shape = cute::Shape<cute::Int<kColumns>, cute::Int<kRows * kWarps>>;
    const auto at = Mma().get_slice(thread).partition_C(cute::make_identity_tensor(Shape()))(index);
    const int column = cute::get<0>(at), row = cute::get<1>(at), span = row / kSpan;
    return {span / kWarps * kSpan + row % kSpan, column, span % kWarps};
  }

  // Which of thread 0's sums make up the piece that starts at `first`.
  LPLB_HOST_DEVICE static constexpr auto piece_indices(Place first) {
    cuda::std::array<int, kPieceSize<T>> indices = {};
    for (int index = 0; index < kSums; ++index) {
      const Place at = place(0, index);
      const int e = at.row - first.row;
      if (at.column == first.column && 0 <= e && e < kPieceSize<T>) indices[e] = index;
    }
    return indices;
  }

  decltype(Blas::get_partitioner().make_accumulator_fragment()) sums_;
};

// The block has exactly kThreads threads. Float uses plain FMA, and double the tensor cores. With
// patches of 64 rows in float, neighbouring lanes read the same values from shared memory.
template <class T, int kThreads = 512, int kTile = 128, int kDepth = 16,
          int kPatchRows = sizeof(T) == 4 ? kTile / 2 : kTile / 4>
class BlasProduct {
  // With this stride, the four columns that a tensor core instruction reads are in different banks.
  static constexpr int kStride = quad_stride(kTile), kSlabSize = kStride * kDepth;

 public:
  // In values of T: two stages, each with a slab for the tile's rows and one for its columns.
  static constexpr int kStagingSize = 4 * kSlabSize;

  // `m` is rows x depth. Its columns and the result's are contiguous, aligned to 16 bytes, and
  // padded to a multiple of 4 rows, `m` with zeros. `weight(k)` is w[k], and `start(i, j)` is the
  // Piece from row i on, which may come from the result itself. Only pieces with an entry of the
  // lower triangle are written. Their padding gets its start, as long as `m` and the weights are
  // finite.
  //
  // All threads of `blocks` blocks call this. `staging` is the caller's shared memory, aligned to
  // 16 bytes, and holds nothing between calls. There is a barrier for each slab, but none at either
  // end: the caller needs one before, and one before it reads the result or uses `staging` again.
  template <class Weight, class Start>
  __device__ __forceinline__ static void lower(MatrixView<T> result, MatrixView<T> m, int rows,
                                               int depth, int block, int blocks, T* staging,
                                               Weight weight, Start start) {
    int stage = 0;
#pragma unroll 1
    for (int job = block;; job += blocks) {
      const Corner tile = tile_of(job);
      if (tile.row >= rows) break;
      const Corner own = patch_of(tile, rows);
      const int i0 = tile.row + own.row, j0 = tile.column + own.column;

      // The first slab and the start are in flight together.
      SlabPart next = fetch(m, rows, depth, tile, 0, weight);
      BlasPatch<T, kThreads, kPatchRows, kPatchColumns, kStep> patch;
      patch.start_from(i0, j0, rows, start);

      // The barrier separates a slab's writes from its reads. No second one is needed: a thread
      // that passes it knows that all have finished reading the other stage, which it writes next.
#pragma unroll 1
      for (int k0 = 0; k0 < depth; k0 += kDepth, stage ^= 1) {
        T *const left = staging + 2 * kSlabSize * stage, *const right = left + kSlabSize;
        publish(next, left, right);
        __syncthreads();
        next = fetch(m, rows, depth, tile, k0 + kDepth, weight);
        if (i0 >= rows) continue;
#pragma unroll 1
        for (int at = 0; at < kSlabSize; at += kStep * kStride)
          patch.template add<kStride>(left + at + own.row, right + at + own.column);
      }

      patch.store(result, i0, j0, rows);
    }
  }

 private:
  static constexpr int kPatchColumns = kTile * kTile / (kThreads / kWarpSize) / kPatchRows;
  static_assert(kTile % kPatchRows == 0 && kTile % kPatchColumns == 0);

  // Columns for one call of cuBLASDx. With more, large tiles of doubles overflow 128 registers.
  static constexpr int kStep = sizeof(T) == 8 && kThreads > 256 && kTile > 64 ? 4 : kDepth;
  static_assert(kDepth % kStep == 0);

  // kLoaders threads share a column of a slab, and each takes kLoads pieces.
  static constexpr int kLoaders = kThreads / kDepth;
  static constexpr int kLoads = kTile / (kLoaders * kPieceSize<T>);
  static_assert(kThreads % kDepth == 0 && kLoads * kLoaders * kPieceSize<T> == kTile);

  // How many columns ahead the L2 cache is asked for M.
  static constexpr int kAhead = 2 * kDepth;

  // One thread's part of a slab, in registers on its way from global to shared memory.
  struct SlabPart {
    Piece<T> left[kLoads], right[kLoads];
    T weight;
  };

  struct Corner {
    int row, column;
  };

  // The lower triangle's tiles are numbered row by row.
  __device__ __forceinline__ static Corner tile_of(int job) {
    int row = 0;
    while (job > row) job -= ++row;
    return {kTile * row, kTile * job};
  }

  // This warp's patch within the tile. A warp without one gets a patch past the last row.
  __device__ __forceinline__ static Corner patch_of(Corner tile, int rows) {
    const int height = min(rows - tile.row, int(kTile)), strips = ceil_div(height, kPatchRows);
    const bool is_diagonal = tile.row == tile.column;
    int to_skip = warp_id();  // the patches are numbered column by column
#pragma unroll 1
    for (int column = 0; column < (is_diagonal ? height : kTile); column += kPatchColumns) {
      const int strip = to_skip + (is_diagonal ? column / kPatchRows : 0);
      if (strip < strips) return {kPatchRows * strip, column};
      to_skip = strip - strips;
    }
    return {rows, 0};
  }

  __device__ __forceinline__ static int slab_column() { return threadIdx.x / kLoaders; }
  __device__ __forceinline__ static int slab_row(int load) {
    return kPieceSize<T> * (threadIdx.x % kLoaders + kLoaders * load);
  }

  __device__ __forceinline__ static void prefetch(const T& entry) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(&entry)));
  }

  // Starts the loads of the slab at column k0, and waits for none. Entries outside `m` are zero.
  template <class Weight>
  __device__ __forceinline__ static SlabPart fetch(MatrixView<T> m, int rows, int depth,
                                                   Corner tile, int k0, Weight weight) {
    SlabPart part = {};
    const int k = k0 + slab_column();
    if (k >= depth) return part;
    part.weight = weight(k);
    const T* const column = &m(0, k);
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const int i = tile.row + slab_row(load), j = tile.column + slab_row(load);
      if (i < rows) part.left[load] = Piece<T>::at(column[i]);
      if (j < rows) part.right[load] = Piece<T>::at(column[j]);
      // While other blocks stream their matrices too, a load from DRAM takes longer than a slab's
      // product. So fetching one slab ahead is not enough.
      if (i < rows && k + kAhead < depth) prefetch(m(i, k + kAhead));
      if (j < i && k + kAhead < depth) prefetch(m(j, k + kAhead));
    }
    return part;
  }

  // Writes this thread's part to shared memory, and applies the weight to the right operand.
  __device__ __forceinline__ static void publish(SlabPart part, T* left, T* right) {
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const int at = slab_row(load) + kStride * slab_column();
      for (T& entry : part.right[load].of) entry *= part.weight;
      Piece<T>::at(left[at]) = part.left[load];
      Piece<T>::at(right[at]) = part.right[load];
    }
  }
};

}  // namespace lplb::dense
