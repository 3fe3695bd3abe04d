// A, and the systems (A diag(w) A^T) y = r, on one block. CpuNormalEquations describes the
// functions.
#pragma once

#include "lplb/dense/block_cholesky.cuh"
#include "lplb/dense/copy.cuh"
#include "lplb/dense/register_product.cuh"

namespace lplb::dense {

// The block has a thread for each row, and all call each function. A function waits for the vector
// that it reads, and ends with a barrier. kLanes lanes share a column: 1 suits shared memory.
// kOneWarp promises at most 32 rows, and makes the strides constants.
template <class T, bool kOneWarp, int kLanes>
class BlockNormalEquations {
 public:
  LPLB_HOST_DEVICE BlockNormalEquations(Arena& shared, Arena& large, int rows, int columns)
      : rows_(rows),
        columns_(columns),
        a_(take_matrix(large, columns)),
        h_(take_matrix(large, rows)),
        cholesky_(h_, rows_, shared.take<T>(BlockCholesky<T>::scratch_size(rows))) {}

  __device__ __forceinline__ MatrixView<T> load(const T* a) const {
    copy_matrix<false>(MatrixView<const T>{a, columns_, 1}, a_, rows_, columns_);
    return a_;
  }

  template <class Take>
  __device__ __forceinline__ void multiply(const T* v, Take take) const {
    dots<1>(a_, rows_, columns_, v, take);
  }

  template <class Take>
  __device__ __forceinline__ void multiply_transposed(const T* v, Take take) const {
    dots<kLanes>(a_.transposed(), columns_, rows_, v, take);
  }

  __device__ __forceinline__ bool factor(const T* weight, T tolerance) const {
    __syncthreads();
    const RegisterProduct<T> product;
    product.lower(
        rows_, columns_, a_, [&](int i, int j) { return a_(i, j) * weight[j]; },
        [&](int i, int j, T sum) { h_(i, j) = sum; });
    cholesky_.factor(tolerance, product);
    return __syncthreads_or(threadIdx.x < rows_ && cholesky_.inverse_root(threadIdx.x) == 0);
  }

  __device__ __forceinline__ void solve(T* r) const {
    __syncthreads();
    cholesky_.solve(MatrixView<T>{r, 1, 0});
  }

 private:
  LPLB_HOST_DEVICE MatrixView<T> take_matrix(Arena& arena, int columns) const {
    const int height = kOneWarp ? 32 : rows_;
    return by_columns(arena.take<T>(size_by_columns(height, columns)), height);
  }

  template <int kParts, class Take>
  __device__ __forceinline__ static void dots(MatrixView<T> m, int rows, int depth, const T* v,
                                              Take take) {
    __syncthreads();
#pragma unroll 1
    for (int i0 = 32 / kParts * warp_id(); i0 < rows; i0 += blockDim.x / kParts) {
      const int i = i0 + lane_id() / kParts, part = lane_id() % kParts;
      T sum = 0;
#pragma unroll 8
      for (int k = part; k < depth; k += kParts) sum += m(min(i, rows - 1), k) * v[k];
      sum = warp_sum<kParts>(sum);
      if (i < rows && part == 0) take(i, sum);
    }
    __syncthreads();
  }

  const int rows_, columns_;
  const MatrixView<T> a_, h_;
  const BlockCholesky<T, kOneWarp> cholesky_;
};

}  // namespace lplb::dense
