// What the batched dense solves are given, on either device.
#pragma once

#include "lplb/common/matrix_view.h"

namespace lplb::dense {

constexpr int kMaxSize = 512;

template <class T>
struct Matrices {
  MatrixView<T, int64_t> first;
  int64_t stride;

  LPLB_HOST_DEVICE MatrixView<T, int64_t> operator[](int64_t index) const {
    return {first.data + index * stride, first.row_stride, first.column_stride};
  }
};

// A X = B, where only the lower triangle of A is read. A is n x n, and B is n x k.
template <class T>
struct Systems {
  Matrices<const T> a, b;
  Matrices<T> x;
  int64_t count, k;
  int n;
};

template <class T>
struct TriangularSystems : Systems<T> {
  bool unit_diagonal;
};

template <class T>
struct SpdSystems : Systems<T> {
  int32_t* info;  // 0, or the order of the first leading minor that is not positive definite
};

}  // namespace lplb::dense
