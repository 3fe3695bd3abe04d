// The System of affine_scaling() for an A with the pattern of a balancing LP, and at most N ranks.
//
// The splits' block of the normal matrix is diagonal but for the last two columns, so they are
// eliminated in closed form, and only the ranks need pivots in sequence. docs/solve_ipm.md has the
// formulas. Each column is first divided by its value in its split, which makes that value 1.
//
// A step has four phases, with a barrier between them:
//   1. each column's thread eliminates its split, and writes its share for its rank;
//   2. each rank's thread sums those, others sum the links, and the last warp the last two columns;
//   3. the last warps solve the ranks' system;
//   4. each column's thread finds its step, and publishes it for the other copies of its split.
// Invariant: no phase reads what it writes. Those copies take the step themselves in phase 1, so
// the barrier of affine_scaling()'s reduction is the only one between two steps.
#pragma once

#include "lplb/ipm/last_columns.cuh"
#include "lplb/ipm/links.cuh"
#include "lplb/ipm/sparse_memory.cuh"

namespace lplb::ipm {

// One warp needs no barrier, and more of them share the work. These numbers were the fastest.
LPLB_HOST_DEVICE constexpr int warps_for(int ranks) {
  return ranks <= 16 ? 1 : ranks <= 32 ? 2 : ranks <= 64 ? 4 : 8;
}

template <class Pattern, int N>
using RankSolver = dense::PairElimination<N, warps_for(N), Pattern::kThreads, Pattern::kMaxRanks>;

// Where the block has warps to spare for RankSolver, they run an instance of their own. Then they
// keep no column in their registers, and have them all for their rows.
enum class Role { kColumns, kRanks, kBoth };

template <class Pattern, int N, Role kRole>
class SparseSystem {
  using Shared = SparseMemory<Pattern>;
  using Copy = typename Shared::Copy;
  static constexpr int kThreads = Pattern::kThreads, kRun = Pattern::kRun;
  using Solver = RankSolver<Pattern, N>;

 public:
  // Every thread of the block calls. Holds a barrier.
  __device__ __forceinline__ SparseSystem(Shared& shared, const Pattern& pattern,
                                          const Problem<float>& problem)
      : s_(shared),
        pattern_(pattern),
        nv_(problem.nv),
        warp_(warp_id()),
        links_(shared.end(), shared.pattern, pattern),
        last_(shared.last, pattern) {
    const auto& column = pattern.column;
    const float scale = quick_reciprocal(column.in_split);
    me_ = {column.in_rank * scale, column.cost * scale, max(column.rank, 0), int(threadIdx.x + 1)};
    if (column.split >= 0) s_.entries[column.split_entry].copy = me_;
    publish({column.in_split, 0.f});
    if (pattern.row.rank >= 0) s_.peak[pattern.row.rank] = pattern.row.peak;
    if constexpr (Solver::kThreads > 32) Solver::Barrier::prepare();
    meet_block();
    if constexpr (kRole == Role::kRanks) return;
    links_.find_own();
#pragma unroll
    for (int k = 0; k < kRun; ++k) first_copies_[k] = s_.entries[column.copies.begin + k].copy;
  }

  // The closed forms cancel nothing large, so there is nothing to refine.
  __device__ __forceinline__ float step(float x, float length, bool /*refine*/) {
    const bool has_columns = kRole != Role::kRanks && 32 * warp_ < nv_;
    const float scaled_x = x * pattern_.column.in_split;
    length_ = length;
    const float inverse_pivot = has_columns ? eliminate_split() : 0.f;
    meet_block();

    if constexpr (kRole != Role::kRanks) {
      if (pattern_.row.rank >= 0) sum_rank();
      links_.sum();
    }
    if (is_from(kThreads - 32)) last_.sum(weight_of(nv_ - 1), weight_of(nv_));
    meet_block();

    if (is_from(Solver::kFirst)) solve_ranks();
    meet_block();

    const float step = has_columns ? scaled_x * reduced_cost(inverse_pivot) : 0.f;
    turn_ ^= 1;
    if (has_columns) publish({scaled_x, step});
    return step;
  }

  __device__ __forceinline__ float residual(float x) {
    const auto& column = pattern_.column;
    const auto& row = pattern_.row;
    if constexpr (kRole == Role::kRanks) return meet_block(), 0.f;
    if (column.split >= 0) s_.products[column.split_entry] = column.in_split * x;
    if (column.rank >= 0) s_.products[column.rank_entry] = column.in_rank * x;
    if (const unsigned index = threadIdx.x - (nv_ - 2); index < 2) s_.last_x[index] = x;
    meet_block();
    float sum = row.peak * s_.last_x[0] + row.artificial * s_.last_x[1] - row.rhs;
    each_in_row([&](int at) { sum += s_.products[at]; });
    return sum;
  }

 private:
  using Step = typename Shared::Step;

  __device__ __forceinline__ bool is_from(int first_thread) const {
    if (kRole == Role::kRanks && first_thread == Solver::kFirst) return true;
    return kRole != Role::kColumns && 32 * warp_ >= first_thread;
  }

  __device__ __forceinline__ void publish(Step step) {
    own_step_ = step;
    if (threadIdx.x < nv_) s_.steps[turn_][threadIdx.x + 1] = step;
  }

  __device__ __forceinline__ float weight_after(Step step) const {
    const float x = moved(step.from, step.step, length_);
    return x * x;
  }
  __device__ __forceinline__ float weight_of(int column_from_one) const {
    return weight_after(s_.steps[turn_][column_from_one]);
  }

  // A run at a time, so that its loads overlap. The padding is zero, so the first needs no test.
  template <class Visit>
  __device__ __forceinline__ void each_after_first_run(typename Pattern::Range range,
                                                       Visit visit) const {
#pragma unroll 1
    for (int at = range.begin + kRun; at < range.end; at += kRun)
#pragma unroll
      for (int k = 0; k < kRun; ++k) visit(at + k);
  }

  template <class Visit>
  __device__ __forceinline__ void each_in_row(Visit visit) const {
    const auto [begin, end] = pattern_.row.entries;
    const int second = begin + kRun < end ? begin + kRun : 0;
#pragma unroll
    for (int k = 0; k < 2 * kRun; ++k) visit(k < kRun ? begin + k : second + k - kRun);
    each_after_first_run({begin + kRun, end}, visit);
  }

  // Calls `visit(copy, weight)` for each copy of this column's split, itself too.
  template <class Visit>
  __device__ __forceinline__ void each_copy(Visit visit) const {
#pragma unroll
    for (int k = 0; k < kRun; ++k) visit(first_copies_[k], first_weights_[k]);
    each_after_first_run(pattern_.column.copies, [&](int at) {
      const Copy copy = s_.entries[at].copy;
      visit(copy, weight_of(copy.column_from_one));
    });
  }

  // A column outside any split acts as if it were in one with no copies and a ridge of 1.
  __device__ __forceinline__ float ridge() const {
    return pattern_.column.split >= 0 ? kRidge<float> : 1.f;
  }

  // Sums of differences, not differences of sums: one weight often dwarfs the rest of its split.
  __device__ __forceinline__ float eliminate_split() {
    const auto& column = pattern_.column;
#pragma unroll
    for (int k = 0; k < kRun; ++k) first_weights_[k] = weight_of(first_copies_[k].column_from_one);
    float pivot = ridge(), in_rank = ridge() * me_.in_rank, cost = ridge() * me_.cost, link = 0.f;
    each_copy([&](const Copy& other, float weight) {
      const float in_my_rank = other.rank == me_.rank ? other.in_rank : 0.f;
      pivot += weight;
      link += weight * in_my_rank;
      in_rank += weight * (me_.in_rank - in_my_rank);
      cost += weight * (me_.cost - other.cost);
    });
    const float inverse_pivot = quick_reciprocal(pivot);
    const float part = weight_after(own_step_) * me_.in_rank * inverse_pivot;
    if (column.rank >= 0)
      s_.entries[column.rank_entry].share = {part * in_rank, part * cost,
                                             part * column.split_artificial, 0.f};
    if (column.first_of_link) links_.couple(link * dense::quick_inverse_root(pivot));
    if (column.first_of_split) last_.add_split(inverse_pivot, me_.cost - cost * inverse_pivot);
    return inverse_pivot;
  }

  __device__ __forceinline__ void sum_rank() {
    const int rank = pattern_.row.rank;
    float diagonal = kRidge<float>, rhs = 0.f, artificial = pattern_.row.artificial;
    each_in_row([&](int at) {
      const auto share = s_.entries[at].share;
      diagonal += share.diagonal, rhs += share.rhs, artificial -= share.artificial;
    });
    links_.matrix()[rank][rank] = diagonal, s_.rhs[rank] = rhs, s_.artificial[rank] = artificial;
  }

  // The last two columns add an outer product each. Their factors are rounded before they are
  // multiplied, so that (i, j) and (j, i) get the same bits.
  __device__ __forceinline__ void solve_ranks() {
    const auto last = last_.reduced();
    const auto in_row = [&](int i) { return last.in_row(s_.peak[i], s_.artificial[i]); };
    const auto entry = [&](float link, float2 left, float2 right) {
      return fmaf(last.peak_weight, __fmul_rn(left.x, right.x),
                  fmaf(last.weight, __fmul_rn(left.y, right.y), link));
    };
    const auto entries = [&](int i, int j) -> float2 {
      const auto two = [&](const float* from) { return reinterpret_cast<const float2&>(from[j]); };
      const float2 links = two(links_.matrix()[i]), peak = two(s_.peak),
                   artificial = two(s_.artificial);
      return {entry(links.x, in_row(i), last.in_row(peak.x, artificial.x)),
              entry(links.y, in_row(i), last.in_row(peak.y, artificial.y))};
    };
    const auto diagonal_and_rhs = [&](int i) -> float2 {
      const float2 mine = in_row(i);
      return {entry(links_.matrix()[i][i], mine, mine),
              s_.rhs[i] + last.peak_weight * last.peak_cost * mine.x +
                  last.weight * last.cost * mine.y};
    };
    Solver(s_.solver, warp_).solve(entries, diagonal_and_rhs, [&](int i, float y) {
      const float2 mine = in_row(i);
      s_.solution[i] = y, s_.last_products[i] = {mine.x * y, mine.y * y};
    });
  }

  // c - A^T y for this thread's scaled column. Whole warps call.
  __device__ __forceinline__ float reduced_cost(float inverse_pivot) const {
    const float* y = s_.solution;
    const auto last = last_.solved(sum_of_pairs<N>(s_.last_products));
    const float mine = fmaf(-me_.in_rank, y[me_.rank], me_.cost);
    float sum = ridge() * mine;
    each_copy([&](const Copy& other, float weight) {
      sum += weight * (mine - fmaf(-other.in_rank, y[other.rank], other.cost));
    });
    if (threadIdx.x == nv_ - 2) return last.peak_cost;
    if (threadIdx.x == nv_ - 1) return last.artificial_cost;
    return (sum - last.in_own_split) * inverse_pivot;
  }

  Shared& s_;
  const Pattern& pattern_;
  const int nv_, warp_;
  // The last warp has another sum.
  Links<Pattern, N, kRole == Role::kBoth ? kThreads - 32 : Solver::kFirst, Solver::kThreads == 32>
      links_;
  const LastColumns<Pattern> last_;
  Copy me_, first_copies_[kRun];
  float first_weights_[kRun], length_;
  Step own_step_;
  int turn_ = 0;
};

}  // namespace lplb::ipm
