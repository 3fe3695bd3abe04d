// Solves one positive semidefinite system on the CPU.
#pragma once

#include <vector>

#include "lplb/dense/pivot.h"

namespace lplb::dense {

template <class T>
inline void add_scaled(T* __restrict target, const T* __restrict source, T factor, int count) {
  for (int i = 0; i < count; ++i) target[i] += factor * source[i];
}

// Keeps its scratch between calls.
template <class T>
class CpuCholesky {
 public:
  explicit CpuCholesky(int n) : n_(n), floor_(n) {}

  // Overwrites the upper triangle of `h` with its factor, whose diagonal is stored inverted.
  void factor(T* h) {
    for (int k = 0; k < n_; ++k) floor_[k] = kPivotTolerance<T> * h[k * n_ + k];
    for (int k = 0; k < n_; ++k) {
      T* const row = h + k * n_;
      const T inverse_root = row[k] = inverse_root_of(row[k], floor_[k]);
      for (int j = k + 1; j < n_; ++j) row[j] *= inverse_root;
      for (int i = k + 1; i < n_; ++i)
        if (row[i] != 0) add_scaled(h + i * n_ + i, row + i, -row[i], n_ - i);
    }
  }

  // Turns a right-hand side into the solution.
  void substitute(const T* h, T* y) const {
    for (int k = 0; k < n_; ++k) {
      const T* const row = h + k * n_;
      y[k] *= row[k];
      add_scaled(y + k + 1, row + k + 1, -y[k], n_ - k - 1);
    }
    for (int k = n_; k--;) {
      const T* const row = h + k * n_;
      T rest = y[k];
      for (int j = k + 1; j < n_; ++j) rest -= row[j] * y[j];
      y[k] = rest * row[k];
    }
  }

 private:
  const int n_;
  std::vector<T> floor_;
};

}  // namespace lplb::dense
