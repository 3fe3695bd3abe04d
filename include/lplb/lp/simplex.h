// The primal simplex method with bounds, started from any point. Written for any Team.
// See Maros, "Computational Techniques of the Simplex Method" (2003), chapter 9.
//
// It has two uses. It takes an optimal point to a vertex, as the crossover of Bixby and Saltzman
// (1994) does. And it decides a program that the interior-point method could not, since it never
// squares the condition of A.
//
//   1. Variables that are nearly at a bound go there, and the logicals form the first basis.
//   2. Each other variable, called superbasic, is pushed until it or a basic variable meets a
//      bound. At an optimal point, that leaves the cost as it is.
//   3. While a basic variable is out of its bounds, pivots reduce the sum of those violations
//      (phase 1). Then they reduce the cost (phase 2).
//
// Rounding the data to float can break ties and make equations inconsistent. To undo that, the
// method may move a cost or a bound of the scaled program. Each move is at most kSlightChange times
// the sum of its size and the program's small_cost or small_value. `finishes_float` (optimality.h)
// says that the solve is in double, on data that were given in float.
//
// scaled_program.h defines the variables v and the logicals. The "noise" of a number is the bound
// on its rounding error that basis_inverse.h computes with it.
//
// Invariant: the basic values solve [A -I] v = 0, and a number below its noise counts as 0.
#pragma once

#include "lplb/lp/basis_inverse.h"
#include "lplb/lp/certificates.h"
#include "lplb/lp/optimality.h"

namespace lplb::lp {

template <class T, class Team, class Normal>
class Simplex {
 public:
  LPLB_HOST_DEVICE Simplex(const Team& team, Normal& normal, State<T>& state,
                           const Tolerances<T>& tolerances)
      : team_(team),
        normal_(normal),
        state_(state),
        program_(state.program),
        at_(state.point.at),
        rows_(state.basis.rows),
        row_of_(state.basis.row_of),
        y_(state.direction.y),
        inverse_(team, normal, state),
        tolerances_(tolerances) {}

  // From a point with a tau of 1, which becomes the optimal vertex. If the point's duals are
  // optimal, the first attempt keeps them. That saves the many degenerate pivots that find others.
  LPLB_HOST_DEVICE Status run(bool has_optimal_duals, Combination<T>& proof) {
    move_to_near_bounds();
    // An attempt fails if the inverse has lost its digits, or the pivots run out. The next one
    // builds the inverse anew. Float has only one attempt, and then hands over to double.
    LPLB_ROLLED
    for (int attempt = 0; attempt < kAttempts; ++attempt) {
      start_with_logicals();
      push_superbasics();
      const bool is_first = attempt == 0;
      const Status status =
          optimize(is_first && has_optimal_duals, is_first && tolerances_.finishes_float, proof);
      if (status != kTrouble) return status;
    }
    return kTrouble;
  }

 private:
  using Inverse = BasisInverse<T, Team, Normal>;
  using Proofs = Certificates<T, Team, Normal>;
  using Row = typename Basis<T>::Row;
  static constexpr int kNonbasic = Basis<T>::kNonbasic, kSuperbasic = Basis<T>::kSuperbasic;
  static constexpr int kNone = -1;
  static constexpr int kAttempts = sizeof(T) == sizeof(float) ? 1 : 6;
  static constexpr int kPivotsPerVariable = 3, kSparePivots = 30;  // of one attempt
  static constexpr T kInfinity = INFINITY, kRounding = Inverse::kRounding;

  // A step may overshoot a bound by this share of the value's noise, and still be feasible.
  static constexpr T kHarrisShare = 0.25;
  // The relative change that one rounding to float typically makes. Where rows nearly agree, only
  // this much of a violation is put down to the rounding of the right-hand sides.
  static constexpr T kDelicateRounding = kEpsilon<float> / 4;
  // The most that a bound or a cost is moved, relatively, to undo the rounding of the data.
  static constexpr T kSlightChange = 1e-4;

  enum class Phase { kFeasibility, kCost };  // 1 and 2 in the textbooks

  // The entering variable moves by `length` in `direction`, which is 1 or -1. The basic variable of
  // `row` then leaves. With no row, the entering one has reached its own bound, which may be
  // infinite.
  struct Step {
    int entering;
    T direction, length;
    int row;
  };

  // Each superbasic goes the way in which the cost falls. If the cost stays, or nothing blocks that
  // way, it goes towards a bound. Whether the point is feasible does not matter yet.
  LPLB_HOST_DEVICE void push_superbasics() {
    find_basic_values();
    for (int entering; (entering = next_superbasic()) != kNone;) {
      set_costs(Phase::kCost);
      T direction = find_edge(entering, Phase::kCost);
      if (direction == 0) direction = towards_nearer_bound(entering);
      if (tolerances_.finishes_float) count_float_rounding_as_noise();
      Step step = ratio_test(entering, direction, Phase::kCost);
      if (step.length == kInfinity) step = ratio_test(entering, -direction, Phase::kCost);
      move(step, Phase::kCost);
    }
  }

  // Widens the noise of the edge's entries to a float's rounding, so that the ratio test ignores
  // entries that were 0 before the data were rounded. A pivot on one would make the duals huge. If
  // such an entry is real, the step violates a bound, and phase 1 mends that.
  LPLB_HOST_DEVICE void count_float_rounding_as_noise() {
    team_.each(program_.rows, [&](int i) { rows_[i].edge_noise *= kEpsilon<float> / kRounding; });
    team_.sync();
  }

  LPLB_HOST_DEVICE Status optimize(bool has_optimal_duals, bool avoids_rounding,
                                   Combination<T>& proof) {
    bool was_degenerate = false;
    LPLB_ROLLED
    for (int pivots = 0; pivots < kPivotsPerVariable * program_.size + kSparePivots; ++pivots) {
      // 1. Find the vertex, and which phase is due.
      find_basic_values();
      const Phase phase = has_violations() ? Phase::kFeasibility : Phase::kCost;
      if (has_optimal_duals && phase == Phase::kCost && is_optimal()) return kOptimal;

      // 2. Price the nonbasic variables, and choose one to enter.
      set_costs(phase);
      find_reduced_costs(phase);
      if (phase == Phase::kFeasibility && violations_are_rounding()) {
        move_violated_bounds();
        continue;
      }
      const int entering = choose_entering(phase, /*shuffle=*/was_degenerate ? pivots : 0);
      if (entering == kNone && phase == Phase::kFeasibility)
        return proves_infeasible(proof) ? kInfeasible : kTrouble;
      if (entering == kNone) {
        take_duals_of_basis();
        return is_optimal() ? kOptimal : kTrouble;
      }

      // 3. Follow its edge to the next vertex.
      if (avoids_rounding) count_float_rounding_as_noise();
      const Step step = ratio_test(entering, reduced_cost(entering) < 0 ? 1 : -1, phase);
      if (step.length == kInfinity)
        return phase == Phase::kCost && is_ray(step) ? kUnbounded : kTrouble;
      was_degenerate = move(step, phase);
    }
    return kTrouble;
  }

  // Near the optimum, a bound is active if its dual is larger than its slack.
  LPLB_HOST_DEVICE void move_to_near_bounds() {
    team_.each(program_.size, [&](int j) {
      const Variable<T> v = program_.variables[j];
      if (!isfinite(at_[j].value)) at_[j].value = v.clamped(0);
      at_[j].each_side([&](auto side, int, T sign) {
        if (side.dual > side.slack && side.slack <= (v.upper - v.lower) / 2)
          at_[j].value = v.bound_towards(-sign);
      });
    });
  }

  LPLB_HOST_DEVICE void start_with_logicals() {
    team_.each(program_.size, [&](int j) {
      const Variable<T> v = program_.variables[j];
      const T value = at_[j].value = v.clamped(isfinite(at_[j].value) ? at_[j].value : 0);
      const bool is_at_bound = value == v.lower || value == v.upper;
      row_of_[j] = j >= program_.columns ? j - program_.columns
                   : is_at_bound         ? kNonbasic
                                         : kSuperbasic;
      if (j >= program_.columns) rows_[j - program_.columns].variable = j;
    });
    inverse_.reset();
  }

  // The one that is furthest from its bounds is the most likely to end in the basis.
  LPLB_HOST_DEVICE int next_superbasic() {
    return index_of_largest(program_.columns, [&](int j) -> T {
      if (row_of_[j] != kSuperbasic) return 0;
      return min(at_[j].value - program_.variables[j].lower,
                 program_.variables[j].upper - at_[j].value);
    });
  }

  LPLB_HOST_DEVICE void find_basic_values() {
    inverse_.solve([&](int j) { return at_[j].value; },
                   [&](int i) -> T& { return at_[rows_[i].variable].value; },
                   [&](int i) -> T& { return rows_[i].value_noise; });
  }

  // Fills the rows' edges. Returns the sign of the entering variable's change at which the cost
  // falls, or else 0. It may move that variable's cost, to restore a tie.
  LPLB_HOST_DEVICE T find_edge(int entering, Phase phase) {
    inverse_.solve([&](int j) { return T(j == entering); },
                   [&](int i) -> T& { return rows_[i].edge; },
                   [&](int i) -> T& { return rows_[i].edge_noise; });
    T slope = 0, noise = 0, terms = 0;
    team_.each(program_.rows, [&](int i) {
      slope += rows_[i].cost * rows_[i].edge;
      terms += fabs(rows_[i].cost * rows_[i].edge);
      noise += fabs(rows_[i].cost) * rows_[i].edge_noise;
    });
    const T own = nonbasic_cost(entering, phase);
    team_.sums(slope, noise, terms);
    slope += own;
    if (fabs(slope) <= noise) return 0;
    // Costs that were equal before they were rounded to float become equal again.
    const bool is_rounding = fabs(slope) <= kEpsilon<float> * (terms + fabs(own)) &&
                             fabs(slope) <= kSlightChange * (fabs(own) + program_.small_cost);
    if (tolerances_.finishes_float && phase == Phase::kCost && is_rounding) {
      if (team_.is_first()) program_.variables[entering].cost = own - slope;
      team_.sync();
      return 0;
    }
    return slope < 0 ? 1 : -1;
  }

  // -1 below the lower bound, 1 above the upper one, and else 0.
  LPLB_HOST_DEVICE T violation(const Row& row) const {
    const T value = at_[row.variable].value,
            beyond = value - program_.variables[row.variable].clamped(value);
    return fabs(beyond) <= row.value_noise ? 0 : beyond > 0 ? 1 : -1;
  }

  LPLB_HOST_DEVICE bool has_violations() const {
    bool found = false;
    team_.each(program_.rows, [&](int i) { found |= violation(rows_[i]) != 0; });
    return team_.any(found);
  }

  // Of the basic variables. Phase 1 minimizes the sum of their violations.
  LPLB_HOST_DEVICE void set_costs(Phase phase) {
    team_.each(program_.rows, [&](int i) {
      rows_[i].cost =
          phase == Phase::kCost ? program_.variables[rows_[i].variable].cost : violation(rows_[i]);
    });
  }

  LPLB_HOST_DEVICE T nonbasic_cost(int j, Phase phase) const {
    return phase == Phase::kFeasibility ? 0 : program_.variables[j].cost;
  }
  LPLB_HOST_DEVICE T& reduced_cost(int j) const { return at_[j].residual; }

  LPLB_HOST_DEVICE void find_reduced_costs(Phase phase) {
    inverse_.solve_transposed(y_, [&](int j, WithTerms<T> product) {
      const T reduced = nonbasic_cost(j, phase) - product.value;
      reduced_cost(j) = row_of_[j] < 0 && fabs(reduced) > kRounding * product.terms ? reduced : 0;
    });
  }

  // Also finds its edge. Where that does not bear out the reduced cost, it was only the noise of y,
  // and the next candidate is tried.
  LPLB_HOST_DEVICE int choose_entering(Phase phase, int shuffle) {
    for (;;) {
      const int candidate = most_promising(shuffle);
      if (candidate == kNone || find_edge(candidate, phase) * reduced_cost(candidate) < 0)
        return candidate;
      team_.sync();
      if (team_.is_first()) reduced_cost(candidate) = 0;
      team_.sync();
    }
  }

  // Dantzig's rule: the largest reduced cost. Against cycling, a `shuffle` other than 0 weighs the
  // candidates arbitrarily.
  LPLB_HOST_DEVICE int most_promising(int shuffle) {
    return index_of_largest(program_.size, [&](int j) -> T {
      if (at_[j].value == program_.variables[j].bound_towards(-reduced_cost(j))) return 0;
      const T weight = shuffle ? T(0.1) + arbitrary_share<T>(shuffle * program_.size + j) : 1;
      return fabs(reduced_cost(j)) * weight;
    });
  }

  LPLB_HOST_DEVICE T towards_nearer_bound(int j) const {
    return at_[j].value - program_.variables[j].lower <= program_.variables[j].upper - at_[j].value
               ? -1
               : 1;
  }

  // The bound at which this row's variable stops a move. In phase 1 that is the bound that it
  // violates if it moves towards it, and none if it moves away.
  LPLB_HOST_DEVICE T blocking_bound(const Row& row, T rate, Phase phase) const {
    const T side = phase == Phase::kFeasibility ? row.cost : 0;
    if (fabs(rate) <= row.edge_noise || side * rate > 0) return rate < 0 ? -kInfinity : kInfinity;
    return program_.variables[row.variable].bound_towards(side != 0 ? side : rate);
  }

  // Harris's two passes: of the rows that block first, up to their noise, the largest pivot leaves.
  LPLB_HOST_DEVICE Step ratio_test(int entering, T direction, Phase phase) {
    const auto length_to_bound = [&](const Row& row, T tolerance) {
      const T rate = direction * row.edge;
      const T distance = blocking_bound(row, rate, phase) - at_[row.variable].value;
      return (max(rate < 0 ? -distance : distance, T(0)) + tolerance) / fabs(rate);
    };
    const auto shortness = [&](int i) {
      return 1 / length_to_bound(rows_[i], rows_[i].value_noise * kHarrisShare);
    };
    const int first = index_of_largest(program_.rows, shortness);
    const T own = fabs(program_.variables[entering].bound_towards(direction) - at_[entering].value);
    const T longest = first == kNone
                          ? kInfinity
                          : length_to_bound(rows_[first], rows_[first].value_noise * kHarrisShare);
    if (own <= longest) return {entering, direction, own, kNone};
    const int row = index_of_largest(program_.rows, [&](int i) -> T {
      return length_to_bound(rows_[i], 0) <= longest ? fabs(rows_[i].edge) : 0;
    });
    return {entering, direction, row == kNone ? kInfinity : length_to_bound(rows_[row], 0), row};
  }

  // Returns whether the step was degenerate. Where nothing blocks either way, the feasible set
  // holds a whole line and has no vertex, and the entering variable goes to 0.
  LPLB_HOST_DEVICE bool move(const Step& step, Phase phase) {
    const int entering = step.entering;
    const T direction = step.direction;
    const T before = at_[entering].value;
    const T change = step.length == kInfinity ? -before : direction * step.length;
    const bool is_degenerate =
        step.row != kNone && fabs(change * rows_[step.row].edge) <= rows_[step.row].value_noise;
    team_.sync();
    team_.each(program_.rows, [&](int i) {
      Row& row = rows_[i];
      if (i != step.row) return void(at_[row.variable].value += change * row.edge);
      at_[row.variable].value = blocking_bound(row, direction * row.edge, phase);
      row_of_[row.variable] = kNonbasic;
      row.variable = entering;
    });
    if (team_.is_first()) {
      const bool is_at_bound = step.row == kNone && step.length < kInfinity;
      at_[entering].value =
          is_at_bound ? program_.variables[entering].bound_towards(direction) : before + change;
      row_of_[entering] = step.row == kNone ? kNonbasic : step.row;
    }
    team_.sync();
    if (step.row != kNone) inverse_.pivot(step.row);
    return is_degenerate;
  }

  // In phase 1, after find_reduced_costs(): whether the violations are only the rounding of the
  // caller's data. Pivots that chased those would end at a far and meaningless vertex.
  //
  // y combines the rows as in Farkas's lemma. If the infeasibility that it shows is within a small
  // share of its terms, rounding is to blame. Rows that nearly agree call for more caution. If y
  // combines any such rows, the share is smaller. If the combination's value also depends on
  // their tiny difference in some column (`is_delicate`), the answer is no.
  LPLB_HOST_DEVICE bool violations_are_rounding() {
    bool is_large = false;
    T largest_y = 0;
    team_.each(program_.rows, [&](int i) {
      const T value = at_[rows_[i].variable].value;
      const T bound = program_.variables[rows_[i].variable].clamped(value);
      is_large |= fabs(value - bound) > kSlightChange * (fabs(bound) + program_.small_value);
      largest_y = max(largest_y, fabs(y_[i]));
    });
    if (team_.any(is_large)) return false;
    // If two rows nearly agree, their difference is small, and y cancels it with tiny multiples of
    // other rows. So a tiny entry of y is the sign of such rows.
    team_.maxima(largest_y);
    bool has_tiny_entry = false;
    team_.each(program_.rows,
               [&](int i) { has_tiny_entry |= Proofs::is_nearly_zero({y_[i], largest_y}); });
    const T share = team_.any(has_tiny_entry) ? kDelicateRounding : tolerances_.data_rounding;
    Proofs proofs(team_, normal_, state_,
                  tolerances_.finishes_float ? kEpsilon<float> : Proofs::kOwnRounding);
    // Entries of y up to `cut` are taken as 0; with_cuts() tries several such thresholds.
    const auto is_rounding = [&](T cut) {
      const Combination<T> found = proofs.combine_rows(y_, cut);
      return isfinite(found.least) && !found.is_delicate && found.terms > 0 &&
             fabs(found.least) <= share * found.terms;
    };
    return proofs.with_cuts(program_.rows, [&](int i) { return y_[i]; }, is_rounding);
  }

  LPLB_HOST_DEVICE void move_violated_bounds() {
    team_.each(program_.rows, [&](int i) {
      Variable<T>& v = program_.variables[rows_[i].variable];
      const T value = at_[rows_[i].variable].value;
      v.lower = min(v.lower, value);
      v.upper = max(v.upper, value);
    });
    team_.sync();
  }

  // At the end of phase 1.
  LPLB_HOST_DEVICE bool proves_infeasible(Combination<T>& proof) {
    team_.each(program_.rows, [&](int i) { y_[i] = fabs(y_[i]) > rows_[i].y_noise ? y_[i] : 0; });
    proof = Proofs(team_, normal_, state_).combine_rows(y_, 0);
    return proof.proves(kRounding);
  }

  LPLB_HOST_DEVICE bool is_ray(const Step& step) {
    const auto edge = [&](int j) -> T {
      if (row_of_[j] < 0) return j == step.entering ? step.direction : 0;
      const Row& row = rows_[row_of_[j]];
      return fabs(row.edge) > row.edge_noise ? step.direction * row.edge : 0;
    };
    return Proofs(team_, normal_, state_).is_ray(edge, 0, kRounding);
  }

  LPLB_HOST_DEVICE void take_duals_of_basis() {
    team_.each(program_.rows, [&](int i) { state_.point.y[i] = y_[i]; });
    team_.each(program_.size, [&](int j) {
      const T reduced = program_.variables[j].is_fixed() ? 0 : reduced_cost(j);
      at_[j].sides[0].dual = max(reduced, T(0));
      at_[j].sides[1].dual = max(-reduced, T(0));
    });
  }

  // The same test as the interior-point method's, on the data and not on the inverse.
  LPLB_HOST_DEVICE bool is_optimal() {
    team_.each(program_.size, [&](int j) {
      at_[j].set(program_.variables[j].clamped(at_[j].value), program_.variables[j]);
    });
    return measure(team_, normal_.matrix(), program_, state_.point, state_.scratch,
                   tolerances_.for_vertex())
        .pass();
  }

  // The first index with the largest score, or kNone if no score is above 0. It is a barrier.
  template <class Score>
  LPLB_HOST_DEVICE int index_of_largest(int count, Score score) const {
    T mine = 0, from_the_end = 0;
    team_.each(count, [&](int i) {
      if (const T next = score(i); next > mine) {
        mine = next;
        from_the_end = count - i;
      }
    });
    T largest = mine;
    team_.maxima(largest);
    if (mine < largest) from_the_end = 0;
    team_.maxima(from_the_end);
    return from_the_end > 0 ? count - int(from_the_end) : kNone;
  }

  const Team& team_;
  Normal& normal_;
  State<T>& state_;
  const ScaledProgram<T>& program_;
  Coordinate<T>* const at_;
  Row* const rows_;
  int* const row_of_;
  T* const y_;
  Inverse inverse_;
  const Tolerances<T>& tolerances_;
};

}  // namespace lplb::lp
