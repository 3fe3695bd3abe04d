// The constants and decisions of the affine-scaling iteration, for both devices.
//
// From x = 1, a step is d = X (c - A^T y) with (A X^2 A^T + ridge) y = A X^2 c, and x becomes
// x (1 - length d). Invariant: x stays positive, and but for rounding A x stays as it was.
#pragma once

#include "lplb/common/math.h"

namespace lplb::ipm {

template <class T>
inline constexpr T kRidge = 1e-12;  // added to the diagonal of A X^2 A^T

template <class T>
inline constexpr T kNotAccepted = 0.5;  // every x of a problem that is not accepted

// After these steps rounding can undo the progress, and the guard begins.
constexpr int kUnguardedSteps = 5;

// What rounding adds to A x - b is never taken back, and it adds most in the first steps, while x
// is large. With a large dense A that moves the peak by over 1%. So these steps project the reduced
// cost a second time, which changes nothing in exact arithmetic.
constexpr int kRefinedSteps = 3;

// `top` is the largest step.
template <class T>
LPLB_HOST_DEVICE T step_length(T top) {
  const T length = T(0.999) * quick_reciprocal(top);
  return top > T(1e-9) ? length : T(1);
}

template <class T>
LPLB_HOST_DEVICE T moved(T x, T step, T length) {
  return x * (1 - step * length);
}

// Whether the verdict on the iterate after step `done`, counted from 0, can affect the result.
LPLB_HOST_DEVICE bool needs_verdict(int done, int iterations) {
  return done + 1 >= kUnguardedSteps || done + 1 == iterations;
}

// A value that fails this rules its iterate out. The last variable is the artificial one.
template <class T>
LPLB_HOST_DEVICE bool is_admissible(T x, bool is_last) {
  return is_last ? T(0) <= x && x < T(1e-4) : x - x == T(0);
}

template <class T>
struct Verdict {
  bool accepted = false;
  T merit = 0;

  // `residual` is the largest of |A x - b|, or infinite for an iterate that is ruled out.
  LPLB_HOST_DEVICE static Verdict of(T top, T residual, T objective) {
    return {top < T(0.1) && residual < T(0.05), objective + 2 * residual};
  }

  // The guard: an accepted iterate gives way only to an accepted one with a lower merit.
  LPLB_HOST_DEVICE bool stops_before(const Verdict& next, int done) const {
    return done >= kUnguardedSteps && accepted && !(next.accepted && next.merit < merit);
  }
};

}  // namespace lplb::ipm
