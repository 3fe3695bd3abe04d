// The peer transport: ranks write and read each other's memory, and meet at barriers. For both
// devices. src/lplb_ext/parallel/transport/peer.py orders the steps.
//
// Every rank has the same areas, which all ranks can address, and all layers share:
//   starts  written by the receivers: each slot's first row for this sender
//   in      written by the senders: the rows that this rank computes
//   out     written by this rank, and read by the senders: its results
//   pool    written by the lenders: copies of weights. Later written by this rank, and read by the
//           lenders: those copies' gradients
//
// Protocol. A transfer is: write, barrier, read. Its data moves by plain loads and stores. Barriers
// are kernels of their own, and every rank enqueues the same ones in the same order.
//
// Why a read sees the write, under the PTX memory model. The writing kernel ends before the
// writer's barrier kernel touches memory, by stream order. That kernel stores its signal with
// release at system scope. The reader's barrier kernel loads it with acquire at system scope, and
// ends before the reading kernel starts. Causality order is transitive over these three steps.
//
// Why no write comes too early. An area is written again only after a barrier which its readers
// signal after they have read, and the same three steps order their reads before that write.
//   in, out   Scatters and combines take turns, so the barrier of one frees the area of the other.
//             Where two of a kind follow each other, an extra barrier stands between them.
//   starts    A scatter's barrier, or the next route's exchange, comes between two plans.
//   pool      Each use begins with a barrier. Those of a fetch run on a side stream, and have
//             signals of their own. That stream starts after the rank's earlier work.
//
// Why no signal is lost. Barrier n uses set n % 2 of the signals. A rank enters barrier n + 2 only
// after every other has signalled n + 1, and so has finished reading the signals of n.
// n lives on the device, so it counts a graph's replays too.
//
// Invariant: no rank is more than one barrier ahead.
//
// A signal carries a checksum of what the rank is doing. So ranks that are out of step get an
// error, as do those that wait past the time-out, and neither goes on to read.
#pragma once

#include <chrono>
#include <cuda/atomic>
#include <thread>

#include "lplb/balance/inputs.h"
#include "lplb/common/require.h"

namespace lplb::parallel {

LPLB_HOST_DEVICE uint64_t nanoseconds_while_waiting() {
#ifdef __CUDA_ARCH__
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
#else
  std::this_thread::yield();
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
#endif
}

// A rank's words are n, and then two sets with a signal from each rank: n above the checksum.
struct Barrier {
  using Word = cuda::atomic_ref<uint64_t, cuda::thread_scope_system>;

  int members() const { return ranks; }

  template <class Team>
  LPLB_HOST_DEVICE void operator()(const Team& team) const {
    const uint32_t number = own[0] + 1;
    const uint64_t signal = uint64_t(number) << 32 | uint32_t(checksum + *layer);
    const int set = 1 + number % 2 * ranks;
    team.each(ranks, [&](int other) {
      Word(of_rank[other][set + rank]).store(signal, cuda::memory_order_release);
    });
    team.each(ranks, [&](int other) {
      uint64_t seen, start = 0;
      while ((seen = Word(own[set + other]).load(cuda::memory_order_acquire)) >> 32 != number) {
        const uint64_t now = nanoseconds_while_waiting();
        start = start ? start : now;
        require(now - start <= timeout_ns, "transport=\"peer\": a rank did not come in time");
      }
      require(seen == signal,
              "transport=\"peer\": the ranks call different layers, or differ in their shapes, "
              "dtypes or need of gradients");
    });
    team.sync();
    team.each(1, [&](int) { own[0] = number; });
  }

  uint64_t* own;
  uint64_t* const* of_rank;
  const int32_t* layer;
  int rank, ranks;
  uint32_t checksum;
  uint64_t timeout_ns;
};

// From a route to where each row and each copy goes.
//
// Rows are numbered over all ranks. A rank has `capacity` rows for its own experts, and as many
// again for its copies. In each part they are grouped by slot, and then by sender. A copy's place
// in the pool is the number of its slot among that rank's empty ones.
struct PeerPlan {
  static constexpr int32_t kNotLent = -1;

  int members() const { return shape.slots; }

  template <class Team>
  LPLB_HOST_DEVICE void operator()(const Team& team) const {
    const int per_rank = shape.per_rank.value();
    team.each(shape.slots, [&](int index) { first_holder[index] = ~0u; });
    team.each(own_slots * shape.ranks, [&](int index) { lent[index] = kNotLent; });
    team.each(per_rank, [&](int place) {
      uint32_t total = 0;
      for (int index = place; index < shape.slots; index += per_rank) total += received[index];
      totals[place] = total;
    });
    team.sync();
    team.each(shape.slots, [&](int slot) {
      if (balance::is_routed(home[slot], shape.slots)) team.lower(first_holder[home[slot]], slot);
    });
    team.each(per_rank, [&](int place) { place_rows(place); });
    team.sync();
    team.each(shape.slots, [&](int slot) { note_if_lent(slot); });
  }

  LPLB_HOST_DEVICE void place_rows(int place) const {
    const int per_rank = shape.per_rank.value();
    const int64_t* const own_home = home + rank * per_rank;
    uint32_t home_end = 0, copies_end = 0;
    int pool_places = 0;
    for (int earlier = 0; earlier <= place; ++earlier) {
      const bool is_empty = own_home[earlier] < 0;
      home_end += is_empty ? 0 : totals[earlier], copies_end += is_empty ? totals[earlier] : 0;
      pool_places += is_empty;
    }
    require(home_end <= capacity && copies_end <= (pool_size ? capacity : 0),
            "transport=\"peer\": a rank got more rows than its buffers were made for");
    const bool is_copy = own_home[place] < 0;
    if (place < own_slots) home_ends[place] = home_end;
    if (is_copy && pool_places <= pool_size) copy_ends[pool_places - 1] = copies_end;
    if (place == per_rank - 1)  // another rank may have more empty slots
      for (int unused = pool_places; unused < pool_size; ++unused) copy_ends[unused] = copies_end;
    const uint32_t first_of_rank = rank * capacity * (pool_size ? 2 : 1);
    uint32_t row = first_of_rank + (is_copy ? capacity + copies_end : home_end) - totals[place];
    for (int sender = 0; sender < shape.ranks; ++sender) {
      starts_of_rank[sender][rank * per_rank + place] = row;
      row += received[sender * per_rank + place];
    }
  }

  LPLB_HOST_DEVICE void note_if_lent(int slot) const {
    if (home[slot] >= 0 || !balance::is_routed(for_batch[slot], shape.slots)) return;
    const int per_rank = shape.per_rank.value(), borrower = shape.rank_of(slot);
    const uint32_t place = first_holder[for_batch[slot]] - rank * per_rank;
    if (place >= uint32_t(own_slots)) return;
    int pool_place = 0;
    for (int earlier = borrower * per_rank; earlier < slot; ++earlier)
      pool_place += home[earlier] < 0;
    require(pool_place < pool_size, "transport=\"peer\": a rank has more copies than its pool");
    lent[place * shape.ranks + borrower] = pool_place;
  }

  balance::Shape shape;
  int rank, own_slots, pool_size;
  uint32_t capacity;
  const int64_t* home;                  // the placement that the weights follow
  const int32_t *for_batch, *received;  // the route's
  uint32_t *first_holder, *totals;      // scratch: for each expert, and for each own slot
  int32_t* const* starts_of_rank;
  int32_t *home_ends, *copy_ends;
  int32_t* lent;  // (own_slots, ranks): the copy's place in that rank's pool, or kNotLent
};

}  // namespace lplb::parallel
