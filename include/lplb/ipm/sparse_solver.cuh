// Solves one problem on one block if it is a balancing LP, by the code for its number of ranks.
#pragma once

#include "lplb/common/launch.cuh"
#include "lplb/ipm/affine_scaling.cuh"
#include "lplb/ipm/sparse_pattern.cuh"
#include "lplb/ipm/sparse_system.cuh"

namespace lplb::ipm {

// The sizes for which the ranks' system is compiled. Each pivot costs time, even one of padding.
LPLB_HOST_DEVICE constexpr int next_size(int ranks) {
  return ranks + (ranks < 32 ? 8 : ranks < 64 ? 16 : 32);
}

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
    return pattern.find(memory_.pattern, problem) && solve<8>(pattern, problem, reductions, bytes);
  }

 private:
  template <int N>
  __device__ __forceinline__ bool solve(const Pattern& pattern, const Problem<float>& problem,
                                        Reductions<kThreads>& reductions, int bytes) {
    if constexpr (N < Pattern::kMaxRanks) {
      if (pattern.ranks > N) return solve<next_size(N)>(pattern, problem, reductions, bytes);
    }
    static_assert(N <= Pattern::kMaxRanks, "a bucket's NC must be one of the sizes");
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
