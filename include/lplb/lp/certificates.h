// Proofs that a program is infeasible, or has a ray. Written for any Team.
//
// Where a proof needs a sum to be 0, that sum must cancel down to the rounding of its own terms. To
// be small is not enough: a solution that is merely large looks the same. So an iterate's entries
// that are on their way to 0 are cut off first, at one threshold after another.
#pragma once

#include "lplb/lp/newton.h"

namespace lplb::lp {

// With weights that are all alike, a pivot below this part of its diagonal means dependent rows.
template <class T>
inline constexpr T kDependentPivot = 256 * kEpsilon<T>;

template <class T, class Team, class Normal>
class Certificates {
 public:
  LPLB_HOST_DEVICE Certificates(const Team& team, Normal& normal, const ScaledProgram<T>& program,
                                Point<T>& point, const Direction<T>& scratch, T tolerance)
      : team_(team),
        normal_(normal),
        p_(program),
        point_(point),
        d_(scratch),
        tolerance_(tolerance) {}

  // A combination y of the rows, and what it shows.
  struct Combination {
    T value;       // the least that the combination can be within the bounds, which should be 0
    bool proves;   // that it cannot, even if all bounds give way by half the tolerance
    bool cancels;  // on every variable that is not fixed
  };

  // From the point's y, which converges only until the normal equations lose its direction. So if
  // that fails, from the nearest y that cancels on the variables that are far from their bounds.
  LPLB_HOST_DEVICE Combination prove_infeasible() {
    team_.each(p_.rows, [&](int i) { d_.y[i] = point_.y[i]; });
    LPLB_ROLLED
    for (bool is_first = true;; is_first = false) {
      const Combination found = combine_rows();
      if (found.proves || !is_first) return found;
      factor_on([&](int j) {
        bool is_far = true;
        point_.at[j].each_side([&](auto side, int, T) { is_far &= side.dual < side.slack; });
        return is_far;
      });
      cancel();
    }
  }

  // No step can mend dependent equations that contradict each other, since their pivots are
  // dropped. This finds the combination that shows it, in what the least squares leave of the
  // point's residual.
  LPLB_HOST_DEVICE Combination find_contradiction() {
    factor_on([](int) { return true; });
    team_.each(p_.rows, [&](int i) { d_.y[i] = point_.residual[i], d_.y_per_growth[i] = 0; });
    LPLB_ROLLED
    for (int round = 0; round < kRounds; ++round) {
      team_.each(p_.rows, [&](int i) { d_.by_row[i] = d_.y[i]; });
      normal_.solve(d_.by_row);
      team_.each(p_.rows, [&](int i) { d_.by_row[i] = d_.y_per_growth[i] += d_.by_row[i]; });
      times_normal([&](int i, T sum) { d_.y[i] = point_.residual[i] - sum; });
    }
    cancel();
    return combine_rows();
  }

  // From the point's values. If true, the coordinates hold a ray whose cost is -1.
  LPLB_HOST_DEVICE bool find_ray() {
    return with_cuts(
        p_.columns, [&](int j) { return point_.at[j].value; },
        [&](T cut) {
          T gain = 0, terms = 0, excess = 0;
          team_.each(p_.columns, [&](int j) {
            const Variable<T> v = p_.variables[j];
            const T value = point_.at[j].value;
            const T kept = fabs(value) > cut && !isfinite(v.bound_towards(value)) ? value : 0;
            point_.at[j].ray = kept, d_.by_column[j] = fabs(kept);
            gain -= v.cost * kept, terms += fabs(v.cost * kept);
          });
          normal_.template multiply<true>(d_.by_column, [&](int i, T sum) { d_.by_row[i] = sum; });
          team_.each(p_.columns, [&](int j) { d_.by_column[j] = point_.at[j].ray; });
          normal_.multiply(d_.by_column, [&](int i, T sum) {
            const Variable<T> v = p_.variables[p_.columns + i];
            if (!isfinite(v.bound_towards(sum))) return;
            const T weighted = fabs(sum) * stricter(p_.c_size / p_.cost_unit * v.unit);
            excess = max(excess, fabs(sum) <= rounding() * d_.by_row[i] ? weighted : T(INFINITY));
          });
          team_.sums(gain, terms), team_.maxima(excess);
          team_.each(p_.columns, [&](int j) { point_.at[j].ray /= gain; });
          return holds(gain, terms, excess);
        });
  }

 private:
  static constexpr int kRounds = 3;  // of refinement

  // From the scratch y. Leaves its own in `by_row`, and the columns' reduced costs in `by_column`.
  LPLB_HOST_DEVICE Combination combine_rows() {
    Combination found{};
    with_cuts(
        p_.rows, [&](int i) { return d_.y[i]; },
        [&](T cut) {
          const auto kept = [&](int i) {
            const T y = d_.y[i];
            const bool has_bound = isfinite(p_.variables[p_.columns + i].bound_towards(-y));
            return fabs(y) > cut && has_bound ? y : 0;
          };
          T value = 0, terms = 0, excess = 0, acts = 0;
          const auto add = [&](const Variable<T>& v, T reduced) {
            if (reduced == 0) return;
            const T least_term = reduced * v.bound_towards(-reduced);
            value += least_term, terms += fabs(least_term), acts += !v.is_fixed();
          };
          team_.each(p_.rows, [&](int i) { d_.by_row[i] = fabs(kept(i)); });
          normal_.template multiply_transposed<true>(d_.by_row,
                                                     [&](int j, T sum) { d_.by_column[j] = sum; });
          team_.each(p_.rows,
                     [&](int i) { add(p_.variables[p_.columns + i], d_.by_row[i] = kept(i)); });
          normal_.multiply_transposed(d_.by_row, [&](int j, T sum) {
            const Variable<T> v = p_.variables[j];
            const bool is_zero = !v.is_fixed() && fabs(sum) <= rounding() * d_.by_column[j];
            if (is_zero && !isfinite(v.bound_towards(sum)))
              excess = max(excess, fabs(sum) * stricter(p_.b_size / p_.value_unit / v.unit));
            add(v, d_.by_column[j] = is_zero ? 0 : -sum);
          });
          team_.sums(value, terms, acts), team_.maxima(excess);
          found = {value, holds(value, terms, excess), acts == 0 && terms > 0};
          return found.proves || found.cancels;
        });
    return found;
  }

  // With a weight of 1 for the variables that are chosen and not fixed, and 0 for the others.
  template <class Chooses>
  LPLB_HOST_DEVICE void factor_on(Chooses chooses) {
    team_.each(p_.size, [&](int j) { d_.weights[j] = !p_.variables[j].is_fixed() && chooses(j); });
    normal_.factor(d_.weights, kDependentPivot<T>);
  }

  // Calls `take(i, entry)` for the normal matrix times `by_row`.
  template <class Take>
  LPLB_HOST_DEVICE void times_normal(Take take) {
    normal_.multiply_transposed(d_.by_row,
                                [&](int j, T sum) { d_.by_column[j] = d_.weights[j] * sum; });
    normal_.multiply(d_.by_column, [&](int i, T sum) {
      take(i, sum + d_.weights[p_.columns + i] * d_.by_row[i]);
    });
  }

  // Keeps the scratch y on the rows whose pivots were dropped, and makes it cancel with the others.
  LPLB_HOST_DEVICE void cancel() {
    LPLB_ROLLED
    for (int round = 0; round < kRounds; ++round) {
      team_.each(p_.rows, [&](int i) { d_.by_row[i] = d_.y[i]; });
      times_normal([&](int i, T sum) { d_.by_row[i] = sum; });
      normal_.solve(d_.by_row);
      team_.each(p_.rows, [&](int i) { d_.y[i] -= d_.by_row[i]; });
    }
  }

  LPLB_HOST_DEVICE T rounding() const { return max(tolerance_ * T(0.001), 16 * kEpsilon<T>); }

  // The weight of an error that is to be small on the caller's scale too.
  LPLB_HOST_DEVICE T stricter(T ratio) const { return max(T(1), ratio / p_.a_size); }

  LPLB_HOST_DEVICE bool holds(T value, T terms, T excess) const {
    return value > max(tolerance_ / 2, 16 * kEpsilon<T>) * terms && excess <= tolerance_ * value;
  }

  template <class Entry, class Try>
  LPLB_HOST_DEVICE bool with_cuts(int count, Entry entry, Try passes) {
    T largest = 0;
    team_.each(count, [&](int i) { largest = max(largest, fabs(entry(i))); });
    team_.maxima(largest);
    LPLB_ROLLED
    for (T share = kEpsilon<T>; share < T(0.1); share *= sizeof(T) == 4 ? 16 : 256)
      if (passes(share * largest)) return true;
    return false;
  }

  const Team& team_;
  Normal& normal_;
  const ScaledProgram<T>& p_;
  Point<T>& point_;
  const Direction<T>& d_;
  const T tolerance_;
};

}  // namespace lplb::lp
