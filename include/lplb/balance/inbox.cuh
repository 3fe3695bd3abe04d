// The exchange of counts through peer memory: counting sends, and planning waits.
//
// Each rank has an inbox: the number of its calls so far, and two sets of rows that take turns. In
// call n, a rank writes its row of set n % 2 in every inbox. Each word carries a bit that flips
// whenever its set is used again, so it announces itself: a relaxed load at system scope sees
// either this call's word or the one before, and no data has to wait for a flag.
//
// Invariant: nobody writes a set in call n + 2 before its owner has read it in call n.
//   The owner's reads of call n come before its call n + 1, in stream order.
//   That call releases at system scope: a fence, and then each row's last word.
//   The writer acquires that word in its own call n + 1, which comes before its call n + 2.
// So no rank gets more than one call ahead. The number of calls lives on the device, and counts the
// replays of a graph and the calls of all layers alike. It may wrap.
#pragma once

#include <cuda/atomic>
#include <cuda/ptx>

#include "lplb/balance/inputs.h"
#include "lplb/common/require.h"

namespace lplb::balance {

class Inbox {
  using Word = cuda::atomic_ref<uint32_t, cuda::thread_scope_system>;

 public:
  __device__ __forceinline__ static uint32_t& calls(const Peers& peers) { return *peers.own; }

  __device__ __forceinline__ Inbox(const Peers& peers, const Shape& shape, uint32_t call)
      : peers_(peers),
        shape_(shape),
        first_(Peers::kHeaderWords + call % 2 * shape.ranks * (shape.experts + 1)),
        tag_((call + 1) / 2 << 31) {}

  // The thread that will send a rank the last word calls this first. Its own work hides the time.
  __device__ __forceinline__ static void release() {
    cuda::atomic_thread_fence(cuda::memory_order_release, cuda::thread_scope_system);
  }

  __device__ __forceinline__ void send(uint32_t* inbox, int sender, int column,
                                       uint32_t value) const {
    word(inbox, sender, column).store((value & kMaxCount) | tag_, cuda::memory_order_relaxed);
  }

  // Waits for one column of `rows` rows from `row` on. The other values get 0.
  template <int kRows>
  __device__ __forceinline__ void receive(int row, int rows, int column, uint32_t (&values)[kRows],
                                          cuda::memory_order order) const {
#pragma unroll 1
    for (uint64_t start = 0;;) {
      uint32_t all = 0;
#pragma unroll
      for (int k = 0; k < kRows; ++k)
        values[k] = k < rows ? word(peers_.own, row + k, column).load(order) : tag_;
#pragma unroll
      for (uint32_t& value : values) all |= value ^= tag_;
      if (all <= kMaxCount) return;
      const uint64_t now = cuda::ptx::get_sreg_globaltimer();
      if (!start) start = now;
      require(now - start <= peers_.timeout_ns,
              "Balancer: a rank did not send its counts within peer_timeout");
    }
  }

  // Once this block has received it.
  __device__ __forceinline__ uint32_t operator()(int row, int column) const {
    if (row >= shape_.ranks) return 0;
    return word(peers_.own, row, column).load(cuda::memory_order_relaxed) & kMaxCount;
  }

 private:
  __device__ __forceinline__ Word word(uint32_t* inbox, int row, int column) const {
    return Word(inbox[first_ + row * (shape_.experts + 1) + column]);
  }

  const Peers& peers_;
  const Shape& shape_;
  const uint32_t first_, tag_;
};

}  // namespace lplb::balance
