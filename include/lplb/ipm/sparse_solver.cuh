// Solves one problem on one block if it is a balancing LP, by the code for its number of ranks.
#pragma once

#include "lplb/common/launch.cuh"
#include "lplb/ipm/affine_scaling.cuh"
#include "lplb/ipm/sparse_pattern.cuh"
#include "lplb/ipm/sparse_system.cuh"

namespace lplb::ipm {

// The sizes for which the ranks' system is compiled. Each pivot costs time, even one of padding.
LPLB_HOST_DEVICE constexpr int step_at(int ranks) {
  return ranks <= 32 ? 8 : ranks <= 64 ? 16 : 32;
}
LPLB_HOST_DEVICE constexpr int size_for(int ranks) { return round_up(ranks, step_at(ranks)); }

// It is laid over shared memory, of which it uses up to kMostBytes.
template <int kThreads, int NC, int NV>
class SparseSolver {
  using Pattern = SparsePattern<kThreads, NC, NV, min(NC, 128)>;

 public:
  static constexpr int kMostBytes =
      sizeof(SparseMemory<Pattern>) +
      link_bytes(Pattern::kMaxRanks, min(NC, 32 * Pattern::kSplitWords));

  // Every thread of the block calls. False if A does not have the pattern, or needs more than
  // `bytes`. Then a barrier must come before the memory is put to other use.
  __device__ __forceinline__ bool solve(const Problem<float>& problem,
                                        Reductions<kThreads>& reductions, int bytes = kMostBytes) {
    memory_.clear();
    Pattern pattern;
    if (!pattern.find(memory_.pattern, problem)) return false;
    if (unsigned(kUsualSize - pattern.ranks) >= step_at(kUsualSize))
      return solve_from<size_for(1)>(pattern, problem, reductions, bytes);
    return solve_as<kUsualSize>(pattern, problem, reductions, bytes);
  }

 private:
  // Its code comes first. Between other kernels, code that lies far from a kernel's start costs
  // several microseconds to fetch. About half of the rows are ranks, and most often a power of two.
  static constexpr int kUsualSize = cuda::std::bit_floor(NC / 2u);
  static_assert(size_for(Pattern::kMaxRanks) == Pattern::kMaxRanks, "NC must be one of the sizes");

  template <int N>
  __device__ __forceinline__ bool solve_from(const Pattern& pattern, const Problem<float>& problem,
                                             Reductions<kThreads>& reductions, int bytes) {
    if constexpr (N < Pattern::kMaxRanks) {
      if (N == kUsualSize || pattern.ranks > N)
        return solve_from<size_for(N + 1)>(pattern, problem, reductions, bytes);
    }
    return solve_as<N>(pattern, problem, reductions, bytes);
  }

  template <int N>
  __device__ __forceinline__ bool solve_as(const Pattern& pattern, const Problem<float>& problem,
                                           Reductions<kThreads>& reductions, int bytes) {
    if (bytes < kMostBytes && sizeof(memory_) + link_bytes(N, pattern.splits) > bytes) return false;
    const auto run = [&]<Role kRole>() {
      SparseSystem<Pattern, N, kRole> system(memory_, pattern, problem);
      affine_scaling(system, problem, reductions);
    };
    constexpr int kFirstSolver = RankSolver<Pattern, N>::kFirst;
    if constexpr (kFirstSolver < max(NC, NV))
      run.template operator()<Role::kBoth>();
    else if (32 * warp_id() < kFirstSolver)
      run.template operator()<Role::kColumns>();
    else
      run.template operator()<Role::kRanks>();
    return true;
  }

  SparseMemory<Pattern> memory_;
};

}  // namespace lplb::ipm
