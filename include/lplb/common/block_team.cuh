// Teams: groups of threads that run one piece of code together, like CUDA's cooperative groups. A
// thread of a team is a "member". An algorithm is written once as a template of its team, and then
// runs on a thread block, on some warps of one, or on one CPU thread (csrc/common/serial_team.h):
//
//     team.each(n, [&](int i) { y[i] = f(x[i]); });         // a parallel loop, with no barrier
//     team.sync();                                          // now all members see all of y
//     uint32_t total = 0;
//     team.each(n, [&](int i) { total += y[next[i]]; });    // each member's part of a sum
//     team.sums(total);                                     // now all members have the whole sum
//
// The teams share this interface, though each has only the part that its users need:
//
//     each(count, visit)    calls visit(i) for each i below count, on one member; no barrier
//     each_from_the_end()   the same, but index 0 goes to the last member
//     sync()                a barrier
//     any(mine)             a barrier that returns whether any member passed true
//     sums(mine...)         a barrier that replaces each argument by its sum over the members
//     maxima(mine...)       the same for the maximum; no value may be negative
//     add(), lower(), ...   see Atomics
//
// Every member must make every call, except those of the atomics that return a value.
// Invariant: a team's each() always gives an index to the same member. So a loop may read what an
// earlier one wrote at the same index with no barrier between them.
#pragma once

#include <cstdint>
#include <type_traits>

#include "lplb/common/arena.h"
#include "lplb/common/part_barrier.cuh"
#include "lplb/common/reduce.cuh"

namespace lplb {

// Atomic updates of an integer, which return its old value. lower() is the minimum, and raise() the
// maximum. Except for swap(), calls of one function commute, so the target's final value does not
// depend on the order of the threads.
struct Atomics {
  template <class T>
  __device__ __forceinline__ static T add(T& target, std::type_identity_t<T> value) {
    return atomicAdd(&target, value);
  }
  __device__ __forceinline__ static uint32_t lower(uint32_t& target, uint32_t value) {
    return atomicMin(&target, value);
  }
  __device__ __forceinline__ static uint32_t raise(uint32_t& target, uint32_t value) {
    return atomicMax(&target, value);
  }
  __device__ __forceinline__ static uint32_t set_bits(uint32_t& target, uint32_t bits) {
    return atomicOr(&target, bits);
  }
  __device__ __forceinline__ static uint32_t swap(uint32_t& target, uint32_t value) {
    return atomicExch(&target, value);
  }

  // add() and raise() with a value from every member. A warp combines its values first, and then
  // needs at most one atomic.
  __device__ __forceinline__ static void add_all(uint32_t& target, uint32_t mine) {
    const uint32_t sum = __reduce_add_sync(kFullWarp, mine);
    if (lane_id() == 0 && sum) add(target, sum);
  }
  __device__ __forceinline__ static void raise_all(uint32_t& target, uint32_t mine) {
    const uint32_t most = __reduce_max_sync(kFullWarp, mine);
    if (lane_id() == 0 && most) raise(target, most);
  }
};

// A whole thread block. Its size must be a multiple of the warp size.
class BlockTeam : public Atomics {
 public:
  // This team has no scratch, and so cannot call sums() or maxima().
  BlockTeam() = default;
  // Takes the scratch for sums() and maxima() of up to `most_reduced` values in one call.
  LPLB_HOST_DEVICE explicit BlockTeam(Arena& shared, int most_reduced = 1)
      : partial_(shared.take<uint64_t>(kMaxWarps * most_reduced)) {}

  template <class Visit>
  __device__ __forceinline__ void each(int count, Visit visit) const {
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += blockDim.x) visit(i);
  }

  // As each(), but from the last member down. A short loop of each kind then falls to different
  // warps, and both run at the same time.
  template <class Visit>
  __device__ __forceinline__ void each_from_the_end(int count, Visit visit) const {
#pragma unroll 1
    for (int i = blockDim.x - 1 - threadIdx.x; i < count; i += blockDim.x) visit(i);
  }

  __device__ __forceinline__ bool is_first() const { return threadIdx.x == 0; }

  __device__ __forceinline__ void sync() const { __syncthreads(); }
  __device__ __forceinline__ bool any(bool mine) const { return __syncthreads_or(mine); }

  // These two end with a second barrier, so that the next call may overwrite the scratch.
  template <class... T>
  __device__ __forceinline__ void sums(T&... mine) const {
    reduce_block(Sum{}, partial_, blockDim.x / kWarpSize, mine...);
    __syncthreads();
  }
  template <class... T>
  __device__ __forceinline__ void maxima(T&... mine) const {
    if constexpr ((std::is_floating_point_v<T> && ...)) {
      // Floats are reduced as their bits, for which there is an instruction, and which keep NaN.
      const auto reduce_bits = [&](auto... bits) {
        maxima(bits...);
        ((mine = cuda::std::bit_cast<T>(bits)), ...);
      };
      reduce_bits(magnitude_bits(mine)...);
    } else {
      reduce_block(Max{}, partial_, blockDim.x / kWarpSize, mine...);
      __syncthreads();
    }
  }

 private:
  static constexpr int kMaxWarps = 32;  // a block has at most 1024 threads

  uint64_t* partial_ = nullptr;  // for each warp, its result for each value
};

// One warp. It needs no scratch, and its sums() and maxima() are for 32-bit integers.
struct WarpTeam : Atomics {
  template <class Visit>
  __device__ __forceinline__ void each(int count, Visit visit) const {
#pragma unroll 1
    for (int i = lane_id(); i < count; i += kWarpSize) visit(i);
  }

  // Returns the greatest of the members' values to all of them. It does not order memory.
  __device__ __forceinline__ uint32_t greatest(uint32_t mine) const {
    return __reduce_max_sync(kFullWarp, mine);
  }
  __device__ __forceinline__ uint64_t greatest(uint64_t mine) const {
    reduce_warp(Max{}, mine);
    return mine;
  }

  // Returns the greatest `value(i)` for i below `count`, which is at least 1, to all members. Up to
  // 32 values need no loop.
  template <class Value>
  __device__ __forceinline__ auto greatest_of(int count, Value value) const {
    auto most = value(min(lane_id(), count - 1));
    if (__builtin_expect(count > kWarpSize, 0))
      each(count, [&](int i) { most = max(most, value(i)); });
    return greatest(most);
  }

  // For an algorithm that passes over one array many times. Returns `use(for_own)`, where
  // `for_own(visit)` calls `visit(element)` for each of this member's elements, by reference.
  //
  // An array of up to kMostPerLane elements for each lane is copied to registers first, and padded
  // with T{}. The padding is visited too, and the copy is not written back. So afterwards,
  // `elements` may or may not have the changes.
  template <int kMostPerLane = 2, class T, class Use>
  __device__ __forceinline__ auto with_own(T* elements, int size, Use use) const {
    if constexpr (kMostPerLane > 0) {
      if (size <= kWarpSize) return in_registers<1>(elements, size, use);
      if (size <= 2 * kWarpSize) return in_registers<2>(elements, size, use);
    }
    if constexpr (kMostPerLane > 2)
      if (size <= kWarpSize * kMostPerLane) return in_registers<kMostPerLane>(elements, size, use);
    return use([&](auto visit) { each(size, [&](int i) { visit(elements[i]); }); });
  }

  // Calls `run()` on one member.
  template <class Run>
  __device__ __forceinline__ void once(Run run) const {
    if (lane_id() == 0) run();
  }

  __device__ __forceinline__ void sync() const { __syncwarp(); }
  __device__ __forceinline__ bool any(bool mine) const {
    __syncwarp();
    return __any_sync(kFullWarp, mine);
  }
  template <class... T>
  __device__ __forceinline__ void sums(T&... mine) const {
    __syncwarp();
    ((mine = __reduce_add_sync(kFullWarp, mine)), ...);
  }
  template <class... T>
  __device__ __forceinline__ void maxima(T&... mine) const {
    __syncwarp();
    ((mine = __reduce_max_sync(kFullWarp, mine)), ...);
  }

 private:
  template <int kPerLane, class T, class Use>
  __device__ __forceinline__ static auto in_registers(const T* elements, int size, Use use) {
    T mine[kPerLane];
#pragma unroll
    for (int k = 0, i = lane_id(); k < kPerLane; ++k, i += kWarpSize)
      mine[k] = i < size ? elements[i] : T{};
    return use([&](auto visit) {
#pragma unroll
      for (T& element : mine) visit(element);
    });
  }
};

// The kThreads threads of a block from kFirst on, in whole warps, while the other warps do
// something else (warp specialization). kBarrier is the number of this team's named barrier. Teams
// that work at the same time need different ones.
template <int kFirst, int kThreads, int kBarrier>
struct PartOfBlock : Atomics, PartBarrier<kBarrier, kThreads> {
  using PartBarrier<kBarrier, kThreads>::sync;
  static constexpr int kFirstWarp = kFirst / kWarpSize, kWarps = kThreads / kWarpSize;

  // The scratch of sums() and maxima(), which take up to two 32-bit values: each warp's results.
  using Partial = uint32_t[2][kWarps];

  // An array of up to kMost elements that lives in the members' registers, one element in each.
  // `each(visit)` calls `visit(index, element)`, and is the only way to reach an element.
  template <class T, int kMost>
  class Own {
    static_assert(kMost <= kThreads);

   public:
    __device__ __forceinline__ explicit Own(int size) : size_(size) {}
    __device__ __forceinline__ int size() const { return size_; }
    template <class Visit>
    __device__ __forceinline__ void each(Visit visit) {
      if (member() < size_) visit(member(), mine_);
    }

   private:
    const int size_;
    T mine_{};
  };

  // `partial` is the caller's shared memory. Only sums() and maxima() need it.
  __device__ __forceinline__ explicit PartOfBlock(Partial* partial = nullptr) : partial_(partial) {}

  __device__ __forceinline__ static bool holds_this_warp() {
    return unsigned(warp_id() - kFirstWarp) < kWarps;
  }
  __device__ __forceinline__ static int member() { return threadIdx.x - kFirst; }

  template <class Visit>
  __device__ __forceinline__ void each(int count, Visit visit) const {
#pragma unroll 1
    for (int i = member(); i < count; i += kThreads) visit(i);
  }

  template <class Visit>
  __device__ __forceinline__ void each_from_the_end(int count, Visit visit) const {
#pragma unroll 1
    for (int i = kThreads - 1 - member(); i < count; i += kThreads) visit(i);
  }

  // For a search in which only the first attempt that succeeds matters. Calls `attempt(team, i)`
  // for each i below `count`, with one warp as that team, so that the attempts run at the same
  // time. The CPU's team runs them in order, and stops at the first that returns true. There is no
  // barrier.
  template <class Try>
  __device__ __forceinline__ void each_in_parts(int count, Try attempt) const {
#pragma unroll 1
    for (int i = warp_id() - kFirstWarp; i < count; i += kWarps) attempt(WarpTeam(), i);
  }

  template <class... T>
  __device__ __forceinline__ void sums(T&... mine) const {
    reduce([](uint32_t value) { return __reduce_add_sync(kFullWarp, value); }, mine...);
  }
  template <class... T>
  __device__ __forceinline__ void maxima(T&... mine) const {
    reduce([](uint32_t value) { return __reduce_max_sync(kFullWarp, value); }, mine...);
  }

 private:
  // Reduces within each warp, and then over the warps' results. The first barrier separates the
  // writes of those from their reads, and the second the reads from the next call's writes.
  template <class OverWarp, class... T>
  __device__ __forceinline__ void reduce(OverWarp over_warp, T&... mine) const {
    static_assert(sizeof...(T) <= std::extent_v<Partial>);
    int written = 0, read = 0;  // the position of a value among `mine`
    const auto publish = [&](uint32_t value) {
      (*partial_)[written++][member() / kWarpSize] = value;
    };
    const auto combine = [&](auto& value) {
      value = over_warp(lane_id() < kWarps ? (*partial_)[read][lane_id()] : 0);
      ++read;
    };
    ((mine = over_warp(mine)), ...);
    if (lane_id() == 0) (publish(mine), ...);
    sync();
    (combine(mine), ...);
    sync();
  }

  Partial* partial_;
};

}  // namespace lplb
