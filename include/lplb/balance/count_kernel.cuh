// The kernel that counts this rank's picks of each expert: a histogram of the ids.
//
// Each block fills a private histogram in its shared memory. The grid is one cluster, and the other
// blocks add their histograms to the first block's. Only that block writes to global memory, so the
// result needs no clearing beforehand. With peers, it writes to their inboxes instead (inbox.cuh).
#pragma once

#include "lplb/balance/for_each_id.cuh"
#include "lplb/balance/inbox.cuh"
#include "lplb/common/cluster.cuh"
#include "lplb/common/launch.cuh"
#include "lplb/common/reduce.cuh"

namespace lplb::balance {

// Sends the first block's histogram to all peers. Each of the block's last threads serves one
// receiver: it loads that rank's address, runs the release fence, and sends the row's last word.
template <int kThreads>
class Sender {
  static_assert(kMaxRanks <= kThreads);

 public:
  // A barrier must come between this and send(). `inboxes` is shared memory for the addresses.
  __device__ __forceinline__ Sender(const CountArguments& arguments, uint32_t** inboxes)
      : peers_(arguments.peers), shape_(arguments.setup.shape), inboxes_(inboxes) {
    if (!peers_.own || blockIdx.x > 0) return;
    call_ = Inbox::calls(peers_) + 1;
    if (receiver() >= shape_.ranks) return;
    uint32_t* const inbox = peers_.inboxes[receiver()];
    Inbox::release();
    inboxes_[receiver()] = inbox;
  }

  __device__ __forceinline__ void send(const uint32_t* row) const {
    const Inbox inbox(peers_, shape_, call_);
    const int experts = shape_.experts, rank = peers_.rank;
    if (receiver() < shape_.ranks) inbox.send(inboxes_[receiver()], rank, experts, row[experts]);
    // A job is one expert and a share of the receivers, so that few experts still use all threads.
    const int parts = max(kThreads / experts, 1);
#pragma unroll 1
    for (int job = threadIdx.x; job < parts * experts; job += kThreads)
#pragma unroll 4
      for (int to = job / experts; to < shape_.ranks; to += parts)
        inbox.send(inboxes_[to], rank, job % experts, row[job % experts]);
    if (threadIdx.x == 0) Inbox::calls(peers_) = call_;
  }

 private:
  __device__ __forceinline__ static int receiver() { return kThreads - 1 - threadIdx.x; }

  const Peers& peers_;
  const Shape& shape_;
  uint32_t** const inboxes_;
  uint32_t call_ = 0;
};

struct CountMemory {
  uint32_t* inboxes[kMaxRanks];
  uint32_t histogram[kMaxExperts + 1];  // the counts, and then the checksum
};

template <int kThreads>
__global__ __launch_bounds__(kThreads) void count_kernel(
    const __grid_constant__ CountArguments arguments) {
  const Setup& setup = arguments.setup;
  const int experts = setup.shape.experts, size = experts + arguments.has_checksum();
  CountMemory& memory = shared_memory<CountMemory>();
  uint32_t* const histogram = memory.histogram;
  for (int i = threadIdx.x; i < size; i += kThreads) histogram[i] = 0;
  __syncthreads();  // The histogram is cleared.
  wait_for_previous_kernel();
  let_next_kernel_start();

  // Count. The first load for the checksum is issued before the ids', so that the two overlap.
  constexpr int kLoadsInFlight = 4;
  const int hashed_slots = arguments.has_checksum() && blockIdx.x == 0 ? setup.shape.slots : 0;
  int64_t expert_in_slot = threadIdx.x < hashed_slots ? setup.phy2log[threadIdx.x] : 0;
  const Sender<kThreads> sender(arguments, memory.inboxes);
  const int64_t valid = arguments.picks.valid_size();
  for_each_id<kLoadsInFlight>(arguments.picks.ids, blockIdx.x * kThreads + threadIdx.x, valid,
                              gridDim.x * kThreads, [&](auto id) {
                                if (is_routed(id, experts)) atomicAdd(&histogram[id], 1);
                              });

  // The first block computes the checksum.
  if (kWarpSize * warp_id() < hashed_slots) {
    uint32_t checksum = 0;
#pragma unroll 1
    for (int slot = threadIdx.x; slot < hashed_slots;) {
      checksum += setup.checksum_of(slot, expert_in_slot);
      slot += kThreads;
      if (slot < hashed_slots) expert_in_slot = setup.phy2log[slot];
    }
    checksum = __reduce_add_sync(kFullWarp, checksum);
    if (lane_id() == 0) atomicAdd(&histogram[experts], checksum);
  }

  // Merge the blocks' histograms.
  if (gridDim.x > 1) {
    Cluster::sync();  // Each block's own histogram is complete.
    if (blockIdx.x > 0)
      for (int expert = threadIdx.x; expert < experts; expert += kThreads)
        atomicAdd(Cluster::in_block(0, histogram + expert), histogram[expert]);
    Cluster::sync();  // The first block's histogram has all counts.
    if (blockIdx.x > 0) return;
  } else {
    __syncthreads();
  }

  if (arguments.peers.own) return sender.send(histogram);
  for (int i = threadIdx.x; i < size; i += kThreads) arguments.counts[i] = histogram[i];
}

}  // namespace lplb::balance
