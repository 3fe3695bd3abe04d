// The CPU's inner loops, in forms that the compiler vectorizes.
#pragma once

#include <cmath>
#include <cstdint>

namespace lplb::dense {

template <class T>
inline void add_scaled(T* __restrict target, const T* __restrict source, T factor, int count) {
  for (int i = 0; i < count; ++i) target[i] += factor * source[i];
}

// Four sources, `stride` apart, in one pass over the target. Python builds with -fwrapv, under
// which an int stride could wrap the indices, and the loop would be much slower.
template <class T>
inline void add_four_scaled(T* __restrict target, const T* __restrict source, int64_t stride,
                            const T (&factors)[4], int count) {
  const auto [a, b, c, d] = factors;
  if (a == 0 && b == 0 && c == 0 && d == 0) return;
  for (int i = 0; i < count; ++i)
    target[i] += (a * source[i] + b * source[i + stride]) +
                 (c * source[i + 2 * stride] + d * source[i + 3 * stride]);
}

// With kMagnitudes, of |a| and b.
template <bool kMagnitudes = false, class T>
inline T dot(const T* a, const T* b, int count) {
  T sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int i = 0; i < count; ++i) sum += (kMagnitudes ? std::abs(a[i]) : a[i]) * b[i];
  return sum;
}

}  // namespace lplb::dense
