// The System of affine_scaling() for an A with the pattern of a balancing LP.
//
// The groups' block of the normal matrix is diagonal but for the artificial column, so they are
// eliminated in closed form, and only the ranks need pivots in sequence. docs/solve_ipm.md has the
// formulas. Each column is first divided by its value in its group, which makes that value 1.
#pragma once

#include "lplb/dense/gauss_jordan.cuh"
#include "lplb/ipm/rule.h"
#include "lplb/ipm/sparse_pattern.cuh"

namespace lplb::ipm {

template <int kThreads, int NC, int NV, int kMaxRanks>
class SparseSystem {
  using Pattern = SparsePattern<kThreads, NC, NV, kMaxRanks>;
  using SolverShared = dense::GaussJordanShared<kMaxRanks>;
  static constexpr int kWarps = kThreads / 32, kStride = kMaxRanks + 4;
  static_assert(SolverShared::kWarps <= kWarps);
  static_assert(kStride % 8 == 4, "the 16-byte loads of eight rows must fall in different banks");

  // A column, as the other members of its group see it.
  struct alignas(16) Member {
    float weight, in_rank, cost;
    int rank;
  };

  // What a column adds to its rank's row of the reduced system.
  struct alignas(16) Share {
    float diagonal, rhs, artificial, unused;
  };

  // The artificial column once the groups are eliminated.
  struct alignas(16) Artificial {
    float weight, cost, damping, unused;
  };

 public:
  static constexpr int kColumns = 1;

  struct Shared {
    typename Pattern::Shared pattern;
    union {
      Member member;  // in a group's row
      Share share;    // in a rank's row
      float product;  // for the residual
    } entries[Pattern::kMaxEntries];
    // The reduced system, less the last two columns' outer products.
    alignas(16) float reduced[kMaxRanks][kStride];
    alignas(16) float peak[kMaxRanks], artificial[kMaxRanks], rhs[kMaxRanks];
    float coupling[NC * NC / 4];  // groups x ranks, over the root of the group's pivot
    float2 group_terms[NC];       // what a group adds to the stiffness, and takes from the cost
    float last_x[2], last_cost[2];
    Artificial reduced_artificial;
    SolverShared solver;
  };

  __device__ __forceinline__ explicit SparseSystem(Shared& shared) : s_(shared) {}

  // Every thread of the block calls. False if A does not have the pattern; then a barrier must
  // come before the shared memory is put to other use.
  __device__ __forceinline__ bool load(const Problem<float>& problem) {
    const int t = threadIdx.x;
    nv_ = problem.nv;
    const float cost = t < nv_ ? problem.c[t] : 0.f;
    b_ = t < problem.nc ? problem.b[t] : 0.f;
#pragma unroll
    for (int i = 0; i < Pattern::kMaxEntries; i += kThreads)
      if (i + t < Pattern::kMaxEntries) s_.entries[i + t].member = {};
    if (!pattern_.find(s_.pattern, problem)) return false;

    const auto& column = pattern_.column;
    const float scale = __fdividef(1.f, column.in_group);
    me_ = {0.f, column.in_rank * scale, cost * scale, max(column.rank, 0)};
    if (column.group >= 0) s_.entries[column.group_entry].member = me_;
    if (t == nv_ - 2 || t == nv_ - 1) s_.last_cost[t - (nv_ - 2)] = cost;

    const float artificial = pattern_.row.artificial;
    if (t < pattern_.groups)  // stands for a group without members
      s_.group_terms[t] = {artificial * artificial * (1.f / kRidge<float>), 0.f};
    else if (t - pattern_.groups < kMaxRanks)
      s_.peak[t - pattern_.groups] = pattern_.row.peak, s_.artificial[t - pattern_.groups] = 0.f;
    for (int i = t; i < pattern_.ranks * (kStride / 4); i += kThreads)
      reinterpret_cast<float4*>(s_.reduced)[i] = {};
    return true;
  }

  // The closed forms cancel nothing large, so there is nothing to refine.
  __device__ __forceinline__ void step(const float (&x)[1], float (&step)[1], bool /*refine*/) {
    const auto& column = pattern_.column;
    const float scaled_x = x[0] * column.in_group;
    me_.weight = scaled_x * scaled_x;
    if (column.group >= 0) s_.entries[column.group_entry].member.weight = me_.weight;
    publish_last(x[0]);
    __syncthreads();
    const float inverse_pivot = eliminate_group();
    __syncthreads();
    sum_rank();
    sum_links();
    if (warp_id() == kWarps - 1) sum_artificial();
    __syncthreads();

    const Artificial artificial = s_.reduced_artificial;
    const float peak_weight = s_.last_x[0] * s_.last_x[0];
    dense::solve_once(
        s_.solver, pattern_.ranks,
        [&](int i, int j) {  // each product is the same for (j, i)
          return fmaf(
              peak_weight, s_.peak[i] * s_.peak[j],
              fmaf(artificial.weight, s_.artificial[i] * s_.artificial[j], s_.reduced[i][j]));
        },
        [&](int i) {
          return s_.rhs[i] + peak_weight * s_.last_cost[0] * s_.peak[i] +
                 artificial.weight * artificial.cost * s_.artificial[i];
        });
    step[0] = 32 * warp_id() < nv_ ? scaled_x * reduced_cost(artificial, inverse_pivot) : 0.f;
  }

  __device__ __forceinline__ float residual(const float (&x)[1]) {
    const auto& column = pattern_.column;
    const auto& row = pattern_.row;
    if (column.group >= 0) s_.entries[column.group_entry].product = column.in_group * x[0];
    if (column.rank >= 0) s_.entries[column.rank_entry].product = column.in_rank * x[0];
    publish_last(x[0]);
    __syncthreads();
    float sum = row.peak * s_.last_x[0] + row.artificial * s_.last_x[1] - b_;
    for_each(row.entries, [&](const auto& entry) { sum += entry.product; });
    return sum;
  }

 private:
  // A run at a time, so that its loads overlap. The padding is zero. With a scheduler for each
  // warp, all take the first run without a branch. With more warps, idle ones would delay the
  // others.
  template <class Visit>
  __device__ __forceinline__ void for_each(typename Pattern::Range range, Visit visit) const {
    const auto visit_run = [&](int at) {
#pragma unroll
      for (int k = 0; k < Pattern::kRun; ++k) visit(s_.entries[at + k]);
    };
    constexpr int kUntested = kWarps <= 4 ? Pattern::kRun : 0;
    if constexpr (kUntested) visit_run(range.begin);
#pragma unroll 1
    for (int at = range.begin + kUntested; at < range.end; at += Pattern::kRun) visit_run(at);
  }

  __device__ __forceinline__ void publish_last(float x) {
    const unsigned index = threadIdx.x - (nv_ - 2);
    if (index < 2) s_.last_x[index] = x;
  }

  // A column outside any group acts as if it were in one with no members and a ridge of 1.
  __device__ __forceinline__ float ridge() const {
    return pattern_.column.group >= 0 ? kRidge<float> : 1.f;
  }

  // Sums of differences, not differences of sums: one weight often dwarfs the rest of its group.
  __device__ __forceinline__ float eliminate_group() {
    const auto& column = pattern_.column;
    float pivot = ridge(), in_rank = ridge() * me_.in_rank, cost = ridge() * me_.cost, link = 0.f;
    for_each(column.members, [&](const auto& entry) {
      const Member other = entry.member;
      const float in_my_rank = other.rank == me_.rank ? other.in_rank : 0.f;
      pivot += other.weight;
      link += other.weight * in_my_rank;
      in_rank += other.weight * (me_.in_rank - in_my_rank);
      cost += other.weight * (me_.cost - other.cost);
    });
    const float inverse_pivot = __fdividef(1.f, pivot), artificial = column.group_artificial;
    const float part = me_.weight * inverse_pivot * me_.in_rank;
    if (column.rank >= 0)
      s_.entries[column.rank_entry].share = {part * in_rank, part * cost, part * artificial, 0.f};
    if (column.first_of_link)
      s_.coupling[column.group * pattern_.ranks + column.rank] = link * rsqrtf(pivot);
    if (column.group >= 0 && column.group_entry == column.members.begin)
      s_.group_terms[column.group] = {artificial * artificial * inverse_pivot,
                                      artificial * (me_.cost - cost * inverse_pivot)};
    return inverse_pivot;
  }

  __device__ __forceinline__ void sum_rank() {
    const unsigned rank = threadIdx.x - pattern_.groups;
    if (rank >= pattern_.ranks) return;
    float diagonal = kRidge<float>, rhs = 0.f, artificial = pattern_.row.artificial;
    for_each(pattern_.row.entries, [&](const auto& entry) {
      const Share share = entry.share;
      diagonal += share.diagonal, rhs += share.rhs, artificial -= share.artificial;
    });
    s_.reduced[rank][rank] = diagonal, s_.rhs[rank] = rhs, s_.artificial[rank] = artificial;
  }

  // Starts at the last warp but one and goes down, away from the warps that have other sums.
  __device__ __forceinline__ void sum_links() {
    const int ranks = pattern_.ranks;
    for (int at = (2 * kThreads - 33 - threadIdx.x) % kThreads; at < pattern_.links;
         at += kThreads) {
      const uchar2 link = s_.pattern.links[at];
      uint32_t common[Pattern::kGroupWords];
#pragma unroll
      for (int w = 0; w < Pattern::kGroupWords; ++w)
        common[w] = s_.pattern.groups_of_rank[w][link.x] & s_.pattern.groups_of_rank[w][link.y];
      float sum = 0.f;
#pragma unroll
      for (int w = 0; w < Pattern::kGroupWords; ++w)
        for (; common[w]; common[w] &= common[w] - 1) {
          const float* coupling = s_.coupling + (32 * w + __ffs(common[w]) - 1) * ranks;
          sum -= coupling[link.x] * coupling[link.y];
        }
      s_.reduced[link.x][link.y] = s_.reduced[link.y][link.x] = sum;
    }
  }

  __device__ __forceinline__ void sum_artificial() {
    float stiffness = 0.f, pull = 0.f;
#pragma unroll
    for (int w = 0; w < Pattern::kGroupWords; ++w) {
      const int group = lane_id() + 32 * w;
      const float2 terms = group < pattern_.groups ? s_.group_terms[group] : float2{};
      stiffness += terms.x, pull += terms.y;
    }
    const float weight = s_.last_x[1] * s_.last_x[1], cost = s_.last_cost[1] - warp_sum(pull);
    const float damping = __fdividef(1.f, fmaf(weight, warp_sum(stiffness), 1.f));
    if (lane_id() == 0) s_.reduced_artificial = {weight * damping, cost, damping, 0.f};
  }

  // c - A^T y for this thread's scaled column. Whole warps call.
  __device__ __forceinline__ float reduced_cost(const Artificial& artificial,
                                                float inverse_pivot) const {
    const float* y = s_.solver.solution;
    float peak_dot = 0.f, artificial_dot = 0.f;
#pragma unroll
    for (int r = 0; r < SolverShared::kMaxRows; ++r) {
      const int i = lane_id() + 32 * r;
      if (i < pattern_.ranks)
        peak_dot += s_.peak[i] * y[i], artificial_dot += s_.artificial[i] * y[i];
    }
    const float peak_cost = s_.last_cost[0] - warp_sum(peak_dot);
    const float artificial_cost = artificial.cost - warp_sum(artificial_dot);

    const float mine = fmaf(-me_.in_rank, y[me_.rank], me_.cost);
    float sum = ridge() * mine;
    for_each(pattern_.column.members, [&](const auto& entry) {
      const Member other = entry.member;
      sum += other.weight * (mine - fmaf(-other.in_rank, y[other.rank], other.cost));
    });
    sum -= pattern_.column.group_artificial * artificial.weight * artificial_cost;
    if (threadIdx.x == nv_ - 2) return peak_cost;
    if (threadIdx.x == nv_ - 1) return artificial_cost * artificial.damping;
    return sum * inverse_pivot;
  }

  Shared& s_;
  Pattern pattern_;
  Member me_;
  float b_;
  int nv_;
};

}  // namespace lplb::ipm
