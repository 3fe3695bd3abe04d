// Counting: ids in, each expert's picks out.
//
// Each block fills a histogram in its shared memory. The blocks are one cluster, and add theirs to
// the first block's between two cluster barriers. Only that block writes, so the result needs no
// clearing beforehand. With peers, it writes to their inboxes instead.
#pragma once

#include "lplb/balance/for_each_id.cuh"
#include "lplb/balance/inbox.cuh"
#include "lplb/common/cluster.cuh"
#include "lplb/common/launch.cuh"
#include "lplb/common/reduce.cuh"

namespace lplb::balance {

// What the first block knows of an exchange with peers. Its last threads each stand for a rank.
template <int kThreads>
class Sender {
  static_assert(kMaxRanks <= kThreads);

 public:
  // A barrier must come between this and send(). `inboxes` is shared memory, for each rank.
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
  uint32_t histogram[kMaxExperts + 1];
};

template <int kThreads>
__global__ __launch_bounds__(kThreads) void count_kernel(
    const __grid_constant__ CountArguments arguments) {
  const Setup& setup = arguments.setup;
  const int experts = setup.shape.experts, size = experts + arguments.has_checksum();
  CountMemory& memory = shared_memory<CountMemory>();
  uint32_t* const histogram = memory.histogram;
  for (int i = threadIdx.x; i < size; i += kThreads) histogram[i] = 0;
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();
  // Asked for before the ids and used after them, so that the two wait for memory together.
  const int hashed_slots = arguments.has_checksum() && blockIdx.x == 0 ? setup.shape.slots : 0;
  int64_t held = threadIdx.x < hashed_slots ? setup.phy2log[threadIdx.x] : 0;
  const Sender<kThreads> sender(arguments, memory.inboxes);
  const int64_t valid = arguments.picks.valid_size();
  for_each_id<4>(arguments.picks.ids, blockIdx.x * kThreads + threadIdx.x, valid,
                 gridDim.x * kThreads, [&](auto id) {
                   if (is_routed(id, experts)) atomicAdd(&histogram[id], 1);
                 });
  if (32 * warp_id() < hashed_slots) {
    uint32_t checksum = 0;
#pragma unroll 1
    for (int slot = threadIdx.x; slot < hashed_slots;) {
      checksum += setup.checksum_of(slot, held);
      if ((slot += kThreads) < hashed_slots) held = setup.phy2log[slot];
    }
    checksum = __reduce_add_sync(kFullWarp, checksum);
    if (lane_id() == 0) atomicAdd(&histogram[experts], checksum);
  }

  if (gridDim.x > 1) {
    Cluster::sync();
    if (blockIdx.x > 0)
      for (int expert = threadIdx.x; expert < experts; expert += kThreads)
        atomicAdd(Cluster::in_block(0, histogram + expert), histogram[expert]);
    Cluster::sync();
    if (blockIdx.x > 0) return;
  } else {
    __syncthreads();
  }
  if (arguments.peers.own) return sender.send(histogram);
  for (int i = threadIdx.x; i < size; i += kThreads) arguments.counts[i] = histogram[i];
}

}  // namespace lplb::balance
