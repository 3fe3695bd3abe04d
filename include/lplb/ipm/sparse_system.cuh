// The System of affine_scaling() for a balancing LP with at most N ranks. Read rule.h first for
// the step, and sparse_pattern.cuh for the shape of A and the words "split" and "rank".
//
// It solves the normal equations by block elimination. Leave the last two columns aside, which
// last_columns.cuh handles. Then no two splits share a column, so the splits' block of the normal
// matrix is diagonal, and they can all be eliminated at once. What remains is the Schur complement:
// a small system with a row for each rank, here called the reduced system.
//
// Each column that is in a split is first divided by its value there, and its x is multiplied by
// that. Let it then have the weight q = x^2, the value a in its rank, and the cost c. With sums
// over the columns of one split:
//
//   pivot      p   = ridge + sum q
//   mean cost  m   = sum q c / p
//   coupling   U_r = sum q a / sqrt(p)       over its columns in rank r
//
// The split adds  sum q a^2 - U_r^2  to the diagonal of rank r,  sum q a (c - m)  to the right-hand
// side of rank r, and  -U_r U_s  to the entry of the ranks r and s. If it has the value u in the
// artificial column, it adds  -sum q a u / p  to rank r's entry in that column. These sums are
// over its columns in r.
//
// Thread t owns column t and row t. A step has four phases, with a block's barrier between them:
//   1. Each column computes its split's sums, and writes its own share of its rank's row.
//   2. Each rank's row adds up those shares. The spare warps compute the entries off the diagonal
//      (links.cuh), and the last warp updates the last two columns (last_columns.cuh).
//   3. The last warps solve the reduced system (dense_ranks.cuh or sparse_ranks.cuh).
//   4. Each column finds its entry of d by back substitution, and publishes it.
//
// A column needs the new x of all its split's columns in phase 1. It computes those itself, in
// advance(), from what they published in phase 4 and from the step's length. So between two steps,
// the barrier in affine_scaling()'s reduction is enough.
//
// Invariant: no phase reads shared memory that another thread writes in that phase, except within
// the solver of phase 3, which has a barrier of its own.
#pragma once

#include <cuda/std/utility>

#include "lplb/ipm/last_columns.cuh"
#include "lplb/ipm/links.cuh"
#include "lplb/ipm/sparse_memory.cuh"

namespace lplb::ipm {

// What a warp does. The columns' warps and the spare ones each run an instance of SparseSystem that
// is compiled with only their own work, so that neither runs out of registers. Both pass the same
// barriers, through meet_block(). If the solver needs more than the spare warps, all run one
// instance.
enum class Role { kColumns, kSpare, kBoth };

// A Solver of the reduced system has:
//   kFirst, kThreads  its threads, which are the last of the block, and their Barrier
//   kBytes            the shared memory that it takes from SparseMemory::end() on
//   kSumsLastColumns  whether it updates the last two columns itself, in place of phase 2
//   solve()           phase 3, which writes y to SparseMemory::solution
//   last_products()   for whole warps in phase 4: the products of y with the two updated columns
template <class Pattern, int N, class Solver, Role kRole>
class SparseSystem {
  using Shared = SparseMemory<Pattern>;
  using Copy = typename Shared::Copy;
  static constexpr int kThreads = Pattern::kThreads, kChunk = Pattern::kChunk;

 public:
  // Every thread of the block calls, and passes one barrier. SparseMemory::clear() and then
  // SparsePattern::find() must have run.
  __device__ __forceinline__ SparseSystem(Shared& shared, const Pattern& pattern,
                                          const Problem<float>& problem, const Solver& solver)
      : shared_(shared),
        pattern_(pattern),
        solver_(solver),
        nv_(problem.nv),
        warp_(warp_id()),
        links_(static_cast<char*>(shared.end()) + Solver::kBytes, shared.pattern, pattern),
        last_(shared.last, pattern, /*gets_ranks=*/Solver::kSumsLastColumns) {
    const auto& column = pattern.column;
    const float scale = quick_reciprocal(column.in_split);
    own_ = {.in_rank = column.in_rank * scale,
            .cost = column.cost * scale,
            .rank = max(column.rank, 0),  // without a rank, in_rank is 0, so any number serves
            .step_index = int(threadIdx.x + 1)};
    if (column.split >= 0) shared_.entries[column.split_entry].copy = own_;
    if (!is_spare()) publish(steps_, {.from = column.in_split, .step = 0.f});  // x = 1
    if (pattern.row.rank >= 0) shared_.peak[pattern.row.rank] = pattern.row.peak;
    if constexpr (Solver::kThreads > kWarpSize) Solver::Barrier::prepare();
    meet_block();
    if (is_spare()) links_.find_own();
#pragma unroll
    for (int k = 0; k < kChunk; ++k)
      first_copies_[k] = shared_.entries[column.copies.begin + k].copy;
    advance(0.f);
  }

  // It never refines: its sums are arranged so that nothing large cancels.
  __device__ __forceinline__ float step(float x, bool /*refine*/) {
    // Phase 1: eliminate the splits.
    const float inverse_pivot = is_spare() ? 0.f : eliminate_split();
    meet_block();

    // Phase 2: assemble the reduced system.
    if (!is_spare() && pattern_.row.rank >= 0) sum_rank();
    if (!Solver::kSumsLastColumns && is_warp_from(kThreads - kWarpSize)) last_.sum(last_weights());
    if (is_spare()) links_.sum();
    meet_block();

    // Phase 3: solve it.
    if (is_warp_from(Solver::kFirst)) solver_.solve(links_.matrix(), last_, last_weights(), warp_);
    meet_block();

    // Phase 4: substitute back.
    float step = 0.f;
    if (!is_spare()) {
      const float scaled_x = x * pattern_.column.in_split;
      step = scaled_x * reduced_cost(inverse_pivot);
      publish(next_steps_, {.from = scaled_x, .step = step});
    }
    cuda::std::swap(steps_, next_steps_);
    return step;
  }

  // Loads what the next step's weights need. Those loads do not depend on `length`, so once this is
  // inlined, they overlap with finding it.
  __device__ __forceinline__ void advance(float length) {
    length_ = length;
    if constexpr (kRole != Role::kSpare)
#pragma unroll
      for (int k = 0; k < kChunk; ++k)
        first_weights_[k] = opaque(weight_of(first_copies_[k].step_index));
  }

  // This thread's row of A x - b. The columns write their terms, and the rows add them up.
  __device__ __forceinline__ float residual(float x) {
    const auto& column = pattern_.column;
    const auto& row = pattern_.row;
    if constexpr (kRole == Role::kSpare) {
      meet_block();
      return 0.f;
    }
    if (column.split >= 0) shared_.products[column.split_entry] = column.in_split * x;
    if (column.rank >= 0) shared_.products[column.rank_entry] = column.in_rank * x;
    if (const unsigned index = threadIdx.x - (nv_ - 2); index < 2) shared_.last_x[index] = x;
    meet_block();
    float sum = row.peak * shared_.last_x[0] + row.artificial * shared_.last_x[1] - row.rhs;
    // Opaque, or the addresses would take up registers during all steps.
    each_in_row({opaque(row.entries.begin), row.entries.end},
                [&](int at) { sum += shared_.products[at]; });
    return sum;
  }

 private:
  using Step = typename Shared::Step;

  // Whether this warp starts at `first_thread` or later. The role often settles it at compile time.
  __device__ __forceinline__ bool is_warp_from(int first_thread) const {
    if (kRole == Role::kSpare && first_thread == Pattern::kFirstSpare) return true;
    return kRole != Role::kColumns && kWarpSize * warp_ >= first_thread;
  }
  __device__ __forceinline__ bool is_spare() const { return is_warp_from(Pattern::kFirstSpare); }

  __device__ __forceinline__ void publish(Step* steps, Step step) {
    steps[own_.step_index] = own_step_ = step;
  }

  // A column's weight, q, once its last step is taken.
  __device__ __forceinline__ float weight_after(Step step) const {
    const float x = moved(step.from, step.step, length_);
    return x * x;
  }
  __device__ __forceinline__ float weight_of(int step_index) const {
    return weight_after(steps_[step_index]);
  }
  // A column's step index is its number plus 1.
  __device__ __forceinline__ float2 last_weights() const {
    return {weight_of(nv_ - 1), weight_of(nv_)};
  }

  // Visits a row's entries past the first chunk, a whole chunk at a time, so that the loads
  // overlap. Callers read the first chunk with no test, since even an empty row has one of zeros.
  template <class Visit>
  __device__ __forceinline__ void each_after_first_chunk(typename Pattern::Range range,
                                                         Visit visit) const {
#pragma unroll 1
    for (int at = range.begin + kChunk; at < range.end; at += kChunk)
#pragma unroll
      for (int k = 0; k < kChunk; ++k) visit(at + k);
  }

  // Visits a row's entries. Most rows fit two chunks, which are read with no branch.
  template <class Visit>
  __device__ __forceinline__ void each_in_row(typename Pattern::Range range, Visit visit) const {
    const auto [begin, end] = range;
    // Opaque, or each of the second chunk's addresses would be kept in a register of its own.
    const int second = (begin + kChunk) * opaque(int(begin + kChunk < end));
#pragma unroll
    for (int k = 0; k < 2 * kChunk; ++k) visit(k < kChunk ? begin + k : second + k - kChunk);
    each_after_first_chunk({begin + kChunk, end}, visit);
  }

  // These two together call `visit(copy, weight)` for each column of this column's split, this one
  // included. Most splits have no later copies.
  template <class Visit>
  __device__ __forceinline__ void each_first_copy(Visit visit) const {
#pragma unroll
    for (int k = 0; k < kChunk; ++k) visit(first_copies_[k], first_weights_[k]);
  }
  template <class Visit>
  __device__ __forceinline__ void each_later_copy(Visit visit) const {
    each_after_first_chunk(pattern_.column.copies, [&](int at) {
      const Copy copy = shared_.entries[at].copy;
      visit(copy, weight_of(copy.step_index));
    });
  }

  // For a column in no split, such as a slack, the sums are empty. With a ridge of 1, the formulas
  // then give just q a^2 and q a c, so it needs no code of its own.
  __device__ __forceinline__ float ridge() const {
    return pattern_.column.split >= 0 ? kRidge<float> : 1.f;
  }

  // Phase 1 for this thread's column. Returns 1 / p. One weight often dwarfs the rest of its split,
  // so c - m and the like are computed as weighted sums of differences, which do not cancel.
  __device__ __forceinline__ float eliminate_split() {
    const auto& column = pattern_.column;
    float pivot = ridge();
    float value_excess = ridge() * own_.in_rank;  // becomes p a - sqrt(p) U_r
    float cost_excess = ridge() * own_.cost;      // becomes p (c - m)
    float in_rank_sum = 0.f;                      // becomes sqrt(p) U_r
    const auto add = [&](const Copy& other, float weight) {
      const float in_own_rank = other.rank == own_.rank ? other.in_rank : 0.f;
      pivot += weight;
      in_rank_sum += weight * in_own_rank;
      value_excess += weight * (own_.in_rank - in_own_rank);
      cost_excess += weight * (own_.cost - other.cost);
    };
    each_first_copy(add);
    each_later_copy(add);
    const float inverse_pivot = quick_reciprocal(pivot);
    const float factor = weight_after(own_step_) * own_.in_rank * inverse_pivot;  // q a / p

    // The arithmetic comes before the conditions, so that the stores need no branch.
    const typename Shared::Share share = {.diagonal = opaque(factor * value_excess),
                                          .rhs = opaque(factor * cost_excess),
                                          .artificial = opaque(factor * column.split_artificial)};
    const float coupling = opaque(in_rank_sum * dense::quick_inverse_root(pivot));
    last_.add_split(inverse_pivot, /*mean_cost=*/own_.cost - cost_excess * inverse_pivot);
    if (column.rank >= 0) shared_.entries[column.rank_entry].share = share;
    if (column.first_of_link) links_.couple(coupling);
    return inverse_pivot;
  }

  // Phase 2 for this thread's row, which is a rank.
  __device__ __forceinline__ void sum_rank() {
    const int rank = pattern_.row.rank;
    float diagonal = kRidge<float>, rhs = 0.f, artificial = pattern_.row.artificial;
    each_in_row(pattern_.row.entries, [&](int at) {
      const auto share = shared_.entries[at].share;
      diagonal += share.diagonal;
      rhs += share.rhs;
      artificial -= share.artificial;
    });
    links_.matrix()[rank][rank] = diagonal;
    shared_.rhs[rank] = rhs;
    shared_.artificial[rank] = artificial;
  }

  // Phase 4: c - A^T y for this thread's scaled column. The split's own unknown is the weighted
  // mean of c - a y over its columns, plus a term from the last two columns. It is never formed,
  // but subtracted term by term, as in phase 1. Whole warps must call.
  __device__ __forceinline__ float reduced_cost(float inverse_pivot) const {
    const float* y = shared_.solution;
    const float mine = fmaf(-own_.in_rank, y[own_.rank], own_.cost);
    float sum = ridge() * mine;
    const auto add = [&](const Copy& other, float weight) {
      sum += weight * (mine - fmaf(-other.in_rank, y[other.rank], other.cost));
    };
    // No load can move past a shuffle or a loop, so all that are sure to be needed come first.
    each_first_copy(add);
    const auto updated = last_.updated();
    const auto last = last_.solved(updated, solver_.last_products());
    each_later_copy(add);
    if (threadIdx.x == nv_ - 2) return last.of_peak;
    if (threadIdx.x == nv_ - 1) return last.of_artificial;
    return (sum - last.in_own_split) * inverse_pivot;
  }

  Shared& shared_;
  const Pattern& pattern_;
  const Solver& solver_;
  const int nv_, warp_;
  Links<Pattern, N, /*kByQuads=*/Solver::kThreads == kWarpSize> links_;
  const LastColumns<Pattern> last_;
  Copy own_;
  Copy first_copies_[kChunk];    // the first chunk of this column's split, cached in registers
  float first_weights_[kChunk];  // their weights in this step
  float length_;                 // of the last step
  Step own_step_;
  Step* steps_ = shared_.steps[0];  // the latest
  Step* next_steps_ = shared_.steps[1];
};

}  // namespace lplb::ipm
