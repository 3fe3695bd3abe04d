// A, and the systems ([A I] diag(w) [A I]^T) y = r, on the CPU. BlockNormalEquations is the GPU's
// twin.
#pragma once

#include <algorithm>

#include "dense/cholesky.h"

namespace lplb::dense {

template <class T>
class CpuNormalEquations {
 public:
  CpuNormalEquations(int rows, int columns)
      : rows_(rows),
        columns_(columns),
        storage_(size_by_columns(rows, round_up(columns, 4))),
        sums_(rows),
        a_(by_columns(storage_.data(), rows)),
        cholesky_(rows) {}
  CpuNormalEquations(const CpuNormalEquations&) = delete;

  // Copies some rows of A, given one after another. The caller may change the copy.
  void load(const T* a, int first, int count) {
    for (int j = 0; j < columns_; ++j)
      for (int i = 0; i < count; ++i) a_(first + i, j) = a[i * columns_ + j];
  }
  MatrixView<T> matrix() { return a_; }

  // Calls `take(i, (A v)[i])`, or with kMagnitudes that of |A|.
  template <bool kMagnitudes = false, class Take>
  void multiply(const T* v, Take take) {
    std::ranges::fill(sums_, T(0));
    for (int j = 0; kMagnitudes && j < columns_; ++j)
      for (int i = 0; i < rows_; ++i) sums_[i] += fabs(a_(i, j)) * v[j];
    for (int j = 0; !kMagnitudes && j < columns_; j += 4) {
      T factors[4];
      four_of(v, j, factors);
      add_four_scaled(sums_.data(), &a_(0, j), a_.column_stride, factors, rows_);
    }
    for (int i = 0; i < rows_; ++i) take(i, sums_[i]);
  }

  // Calls `take(j, (A^T v)[j])`, or with kMagnitudes that of |A|.
  template <bool kMagnitudes = false, class Take>
  void multiply_transposed(const T* v, Take take) {
    for (int j = 0; j < columns_; ++j) take(j, dot<kMagnitudes>(&a_(0, j), v, rows_));
  }

  // Whether a pivot was dropped. There is a weight for each column, and then one for each row.
  bool factor(const T* weight, T tolerance) {
    const MatrixView<T> h = cholesky_.matrix();
    std::fill_n(h.data, size_by_columns(rows_, rows_), T(0));
    for (int j = 0; j < columns_; j += 4) {
      T w[4];
      four_of(weight, j, w);
      for (int i = 0; i < rows_; ++i)
        add_four_scaled(
            &h(i, i), &a_(i, j), a_.column_stride,
            {w[0] * a_(i, j), w[1] * a_(i, j + 1), w[2] * a_(i, j + 2), w[3] * a_(i, j + 3)},
            rows_ - i);
    }
    for (int i = 0; i < rows_; ++i) h(i, i) += weight[columns_ + i];
    return cholesky_.factor(tolerance);
  }

  // Turns r into y.
  void solve(T* r) { cholesky_.solve(r); }

 private:
  // A is padded with columns of zeros.
  void four_of(const T* v, int j, T (&four)[4]) const {
    for (int k = 0; k < 4; ++k) four[k] = j + k < columns_ ? v[j + k] : 0;
  }

  const int rows_, columns_;
  std::vector<T> storage_, sums_;
  const MatrixView<T> a_;
  CpuCholesky<T> cholesky_;
};

}  // namespace lplb::dense
