// A, and the systems ([A I] diag(w) [A I]^T) y = r, on one block. CpuNormalEquations describes the
// functions.
//
// The matrices are in shared memory, or else in global memory. There the other blocks of a cluster
// help with the products that form and factor the normal matrix, and do nothing else.
// Every function of the first block starts and ends with a barrier, and all its threads call it.
#pragma once

#include <bit>

#include "lplb/common/cluster.cuh"
#include "lplb/common/device.h"
#include "lplb/dense/copy.cuh"
#include "lplb/dense/inverted_cholesky.cuh"

namespace lplb::dense {

// The block has a thread for each row. A vector of rows is aligned, and padded with zeros to a
// multiple of 4. kOneWarp promises at most 32 rows, and makes the strides constants.
template <class T, bool kOneWarp, bool kInShared>
class BlockNormalEquations {
 public:
  LPLB_HOST_DEVICE BlockNormalEquations(Arena& shared, Arena& large, int rows, int columns)
      : rows_(rows),
        columns_(columns),
        a_(large.take<T>(stride() * columns)),
        h_(large.take<T>(quad_stride(padded_rows()) * padded_rows())),
        scratch_(shared.take<T>(Cholesky::scratch_size(rows))),
        job_(large.take<int>(1)) {}

  // For a launch of that many clusters, with the matrices in global memory. No block gets less than
  // a tile for each warp, and the clusters still all run at once.
  static int cluster_blocks(int rows, int64_t clusters, const Device& device) {
    const int strips = ceil_div(rows, 32);
    const int most = min<int64_t>(device.cluster_blocks, device.multiprocessors / 2 / clusters);
    return std::bit_floor<unsigned>(max(min(most, strips * (strips + 1) / 16), 1));
  }

  __device__ __forceinline__ MatrixView<T> matrix() const { return {a_, 1, stride()}; }

  __device__ __forceinline__ void load(const T* a, int first, int count) const {
    if (count == 0) return;
    if (first == 0) {
      for (int j = threadIdx.x; j < columns_; j += blockDim.x)
        for (int i = rows_; i % 4; ++i) matrix()(i, j) = 0;
      for (int at = 4 * threadIdx.x; at < normal().column_stride * padded_rows();
           at += 4 * blockDim.x)
        Run<T>::at(h_[at]) = {};
    }
    copy_matrix<false>(MatrixView<const T>{a, columns_, 1}, matrix().from(first, 0), count,
                       columns_);
  }

  // A warp takes a few quads of rows, and its lanes share out the columns.
  template <bool kMagnitudes = false, class Take>
  __device__ __forceinline__ void multiply(const T* v, Take take) const {
    constexpr int kQuads = kInShared ? 2 : 8, kParts = 32 / kQuads;
    const int part = lane_id() % kParts;
    __syncthreads();
#pragma unroll 1
    for (int i0 = 4 * kQuads * warp_id(); i0 < rows_; i0 += kQuads * blockDim.x / 8) {
      const int first = i0 + lane_id() / kParts * 4;
      T a = 0, b = 0, c = 0, d = 0;
#pragma unroll(kInShared ? 4 : 8)
      for (int j = first < rows_ ? part : columns_; j < columns_; j += kParts) {
        const Run<T> quad = load_quad<kMagnitudes>(first, j);
        a += quad.of[0] * v[j], b += quad.of[1] * v[j], c += quad.of[2] * v[j],
            d += quad.of[3] * v[j];
      }
      reduce_warp<kParts>(Sum{}, a, b, c, d);
      if (part < 4 && first + part < rows_)
        take(first + part, part < 2 ? (part ? b : a) : part == 2 ? c : d);
    }
    __syncthreads();
  }

  template <bool kMagnitudes = false, class Take>
  __device__ __forceinline__ void multiply_transposed(const T* v, Take take) const {
    constexpr int kParts = kInShared ? 1 : 4;
    const int part = lane_id() % kParts;
    __syncthreads();
#pragma unroll 1
    for (int j0 = 32 / kParts * warp_id(); j0 < columns_; j0 += blockDim.x / kParts) {
      const int j = j0 + lane_id() / kParts;
      T sums[4] = {};
#pragma unroll 8
      for (int i = j < columns_ ? 4 * part : rows_; i < rows_; i += 4 * kParts) {
        const Run<T> quad = load_quad<kMagnitudes>(i, j), factors = Run<T>::at(v[i]);
#pragma unroll
        for (int e = 0; e < 4; ++e) sums[e] += quad.of[e] * factors.of[e];
      }
      const T sum = warp_sum<kParts>((sums[0] + sums[1]) + (sums[2] + sums[3]));
      if (j < columns_ && part == 0) take(j, sum);
    }
    __syncthreads();
  }

  __device__ __forceinline__ bool factor(const T* weight, T tolerance) const {
    return factor_apart(*this, weight, tolerance);
  }

  __device__ __forceinline__ void solve(T* r) const {
    __syncthreads();
    if (rows_) cholesky().solve(r);
  }

  // For the cluster's other blocks. It returns once the first block has called dismiss_helpers().
  __device__ __forceinline__ void help(const T* weight) const {
    for (meet(); *job_ != kNoJob; meet()) work_on(*job_, weight);
  }
  __device__ __forceinline__ void dismiss_helpers() const { call_helpers(kNoJob); }

 private:
  // Any other job is to update that many last rows.
  static constexpr int kNoJob = 0, kForm = -1;

  using Cholesky = InvertedCholesky<T, kOneWarp>;

  LPLB_HOST_DEVICE int padded_rows() const { return kOneWarp ? 32 : round_up(rows_, 32); }
  LPLB_HOST_DEVICE int stride() const { return quad_stride(kOneWarp ? 32 : rows_); }
  __device__ __forceinline__ MatrixView<T> normal() const {
    return {h_, 1, quad_stride(padded_rows())};
  }
  __device__ __forceinline__ Cholesky cholesky() const { return {normal(), rows_, scratch_}; }

  template <bool kMagnitudes>
  __device__ __forceinline__ Run<T> load_quad(int i, int j) const {
    Run<T> quad = Run<T>::at(matrix()(i, j));
    for (T& entry : quad.of) entry = kMagnitudes ? fabs(entry) : entry;
    return quad;
  }

  __device__ __forceinline__ static void meet() {
    if constexpr (kInShared)
      __syncthreads();
    else
      Cluster::sync();
  }

  __device__ __forceinline__ void call_helpers(int job) const {
    if (!kInShared && threadIdx.x == 0) *job_ = job;
    meet();
  }

  __device__ __forceinline__ void work_on(int job, const T* weight) const {
    // The first block has the solver in its registers, and too few left to keep up with many
    // others.
    const int all = kInShared ? 1 : Cluster::blocks(), resting = all > 2;
    const int blocks = all - resting, block = kInShared ? 0 : Cluster::own_block() - resting;
    const int warps = blocks * blockDim.x / 32, warp = warp_id() * blocks + block;
    if (block >= 0 && job == kForm)
      form(weight, warp, warps);
    else if (block >= 0)
      cholesky().subtract_panel(job, warp, warps);
    meet();
  }

  __device__ __forceinline__ void form(const T* weight, int warp, int warps) const {
    QuadProduct<T, kOneWarp ? 2 : 4>::lower(
        normal(), matrix(), rows_, columns_, warp, warps,
        [&](int j, T entry) { return entry * weight[j]; },
        [&](int first, int j) {
          const T own = j < rows_ ? weight[columns_ + j] : T(0);
          Run<T> quad;
          for (int i = 0; i < 4; ++i) quad.of[i] = first + i == j ? own : T(0);
          return quad;
        });
  }

  // It is long, and the solver calls it in several places.
  __device__ __noinline__ static bool factor_apart(BlockNormalEquations self, const T* weight,
                                                   T tolerance) {
    __builtin_assume(__isShared(self.scratch_));
    if constexpr (kInShared)
      __builtin_assume(__isShared(self.a_)), __builtin_assume(__isShared(self.h_)),
          __builtin_assume(__isShared(weight));
    else
      __builtin_assume(__isGlobal(self.a_)), __builtin_assume(__isGlobal(self.h_)),
          __builtin_assume(__isGlobal(weight));
    self.call_helpers(kForm), self.work_on(kForm, weight);
    const Cholesky cholesky = self.cholesky();
    const auto update = [&](int rows) {
      __builtin_assume(rows > 0);
      if (!kInShared) self.call_helpers(rows);
      self.work_on(rows, weight);
    };
    if (self.rows_) cholesky.factor(tolerance, update);
    return __syncthreads_or(threadIdx.x < self.rows_ && cholesky.inverse_root(threadIdx.x) == 0);
  }

  const int rows_, columns_;
  T *const a_, *const h_, *const scratch_;
  int* const job_;
};

}  // namespace lplb::dense
