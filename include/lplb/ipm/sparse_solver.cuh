// Solves one problem on one block, if its A has the pattern of a balancing LP.
//
// The solvers of SparseSystem's reduced system keep their data in registers, so its size must be a
// constant. It is compiled for several sizes. This class finds the pattern, takes the smallest size
// that holds the ranks, and chooses the solver. All threads see the same pattern, so all take the
// same branch.
#pragma once

#include "lplb/common/launch.cuh"
#include "lplb/ipm/affine_scaling.cuh"
#include "lplb/ipm/dense_ranks.cuh"
#include "lplb/ipm/sparse_pattern.cuh"
#include "lplb/ipm/sparse_ranks.cuh"
#include "lplb/ipm/sparse_system.cuh"

namespace lplb::ipm {

// The compiled sizes are 8, 16, 24, 32, 48, 64, 96 and 128. Small ones are close together, since
// each row of padding costs as much time as a real one.
LPLB_HOST_DEVICE constexpr int size_spacing(int ranks) {
  return ranks <= 32 ? 8 : ranks <= 64 ? 16 : 32;
}
LPLB_HOST_DEVICE constexpr int size_for(int ranks) { return round_up(ranks, size_spacing(ranks)); }

constexpr int kMostSparseRanks = 128;

// The object is the block's shared memory. It uses up to kMostBytes, which is more than its size.
template <int kThreads, int NC, int NV>
class SparseSolver {
  using Pattern = SparsePattern<kThreads, NC, NV, min(NC, +kMostSparseRanks)>;

  // For fewer ranks, finding their order costs more than it saves. The small kernels also lack the
  // part of LastColumns that takes ranks.
  template <int N>
  static constexpr bool kTriesSparseRanks = N >= 64 && Pattern::kFindsLoneRanks;

  template <int N>
  LPLB_HOST_DEVICE static constexpr int bytes_for(int splits) {
    int bytes = sizeof(SparseMemory<Pattern>) + link_bytes(N, splits);
    if constexpr (kTriesSparseRanks<N>) bytes += SparseRanks<Pattern, N>::kBytes;
    return bytes;
  }

 public:
  static constexpr int kMostBytes = bytes_for<Pattern::kMaxRanks>(min(NC, +Pattern::kMaxSplits));

  // Every thread of the block calls. Returns false if A does not have the pattern, or needs more
  // than `bytes`. The caller must then pass a barrier before it puts the memory to other use.
  __device__ __forceinline__ bool solve(const Problem<float>& problem,
                                        Reductions<kThreads>& reductions, int bytes = kMostBytes) {
    memory_.clear();
    Pattern pattern;
    if (!pattern.find(memory_.pattern, problem)) return false;
    const bool is_unusual = unsigned(kUsualSize - pattern.ranks) >= size_spacing(kUsualSize);
    if (is_unusual) return solve_from<size_for(1)>(pattern, problem, reductions, bytes);
    return solve_as<kUsualSize>(pattern, problem, reductions, bytes);
  }

 private:
  // The size that is tested first, so that its code lies at the kernel's start. With a cold
  // instruction cache, code further on takes several microseconds more to fetch. In a balancing LP,
  // about half of the rows are ranks, and their number is most often a power of two.
  static constexpr int kUsualSize = cuda::std::bit_floor(NC / 2u);
  static_assert(size_for(Pattern::kMaxRanks) == Pattern::kMaxRanks, "NC must be one of the sizes");

  // Runs the first size from N on that holds the ranks.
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
    if (bytes < kMostBytes && bytes_for<N>(pattern.splits) > bytes) return false;
    if constexpr (kTriesSparseRanks<N>) {
      const int rounds = SparseRanks<Pattern, N>::analyze(memory_, pattern.ranks);
      if (rounds == 0)  // in this order, the compiler puts the usual case first
        iterate<N, DenseRanks<Pattern, N>>(pattern, problem, reductions);
      else
        iterate<N, SparseRanks<Pattern, N>>(pattern, problem, reductions, rounds);
    } else {
      iterate<N, DenseRanks<Pattern, N>>(pattern, problem, reductions);
    }
    return true;
  }

  // `arguments` are for the Solver's constructor.
  template <int N, class Solver>
  __device__ __forceinline__ void iterate(const Pattern& pattern, const Problem<float>& problem,
                                          Reductions<kThreads>& reductions, auto... arguments) {
    const auto run = [&]<Role kRole>() {
      const Solver solver(memory_, arguments...);
      SparseSystem<Pattern, N, Solver, kRole> system(memory_, pattern, problem, solver);
      affine_scaling(system, problem, reductions);
    };
    if constexpr (Solver::kFirst < Pattern::kFirstSpare)
      run.template operator()<Role::kBoth>();
    else if (kWarpSize * warp_id() < Pattern::kFirstSpare)
      run.template operator()<Role::kColumns>();
    else
      run.template operator()<Role::kSpare>();
  }

  SparseMemory<Pattern> memory_;
};

}  // namespace lplb::ipm
