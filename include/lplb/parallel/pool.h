// Moving whole experts for the peer transport, and the rows that are in use. These are steps, as in
// rows.h, and peers.h has the protocol around them.
//
// Only the device knows which experts move. A block for each part of each expert would mostly find
// nothing to do. So these steps have one item, whose `columns` are workers that share every row.
// Invariant: a lender adds its copies' gradients in the order of the ranks, in Wide<T>, and rounds
// once. So the sum has the same bits on every run.
#pragma once

#include "lplb/parallel/peers.h"
#include "lplb/parallel/vectors.h"

namespace lplb::parallel {

// What PeerPlan found.
struct Lent {
  LPLB_HOST_DEVICE int pool_place(int slot, int rank) const { return places[slot * ranks + rank]; }
  LPLB_HOST_DEVICE bool to_any(int slot) const {
    bool found = false;
    for (int rank = 0; rank < ranks; ++rank) found |= pool_place(slot, rank) >= 0;
    return found;
  }

  const int32_t* places;
  int slots, ranks;
};

// Reads each lent expert once, and writes it to its borrowers' pools.
template <class T, int kSize>
struct PushCopies {
  using Element = T;
  using V = Vector<T, kSize>;

  int64_t items() const { return 1; }

  LPLB_HOST_DEVICE void operator()(int64_t, int worker) const {
    for (int slot = 0; slot < lent.slots; ++slot) {
      if (!lent.to_any(slot)) continue;
      for (int64_t at = worker; at < vectors; at += columns) {
        const V value = weight[slot][at];
        for (int rank = 0; rank < lent.ranks; ++rank)
          if (const int place = lent.pool_place(slot, rank); place >= 0)
            pools[rank][place * vectors + at] = value;
      }
    }
  }

  int columns;
  int64_t vectors;  // of one expert
  Lent lent;
  Rows<const V> weight;
  V* const* pools;
};

template <class T, int kSize>
struct AddGradients {
  using Element = T;
  using V = Vector<T, kSize>;

  int64_t items() const { return 1; }

  LPLB_HOST_DEVICE void operator()(int64_t, int worker) const {
    for (int slot = 0; slot < lent.slots; ++slot) {
      if (!lent.to_any(slot)) continue;
      for (int64_t at = worker; at < vectors; at += columns) add(slot, at);
    }
  }

  LPLB_HOST_DEVICE void add(int slot, int64_t at) const {
    V value = gradient[slot][at];
    Wide<T> sums[kSize];
    for (int i = 0; i < kSize; ++i) sums[i] = value[i];
    for (int rank = 0; rank < lent.ranks; ++rank) {
      const int place = lent.pool_place(slot, rank);
      if (place < 0) continue;
      const V part = pools[rank][place * vectors + at];
      for (int i = 0; i < kSize; ++i) sums[i] += part[i];
    }
    for (int i = 0; i < kSize; ++i) value.set(i, sums[i]);
    gradient[slot][at] = value;
  }

  int columns;
  int64_t vectors;
  Lent lent;
  Rows<V> gradient;
  const V* const* pools;
};

// Copies between two dense matrices on this rank. With `by_slot` they have a row for each slot, of
// which those with picks are copied. Else the rows up to the last end are.
template <class T, int kSize>
struct CopyInUse {
  using Element = T;
  using V = Vector<T, kSize>;

  int64_t items() const { return 1; }

  LPLB_HOST_DEVICE void operator()(int64_t, int worker) const {
    if (!by_slot) return copy(worker, 0, min<int64_t>(ends[slots - 1], num_rows) * vectors);
    for (int slot = 0; slot < slots; ++slot)
      if (ends[slot] > (slot ? ends[slot - 1] : 0))
        copy(worker, slot * vectors, (slot + 1) * vectors);
  }

  LPLB_HOST_DEVICE void copy(int worker, int64_t begin, int64_t end) const {
    for (int64_t at = begin + worker; at < end; at += columns) target[at] = source[at];
  }

  int columns;
  int64_t vectors, num_rows;
  const int32_t* ends;
  int slots;
  bool by_slot;
  const V* source;
  V* target;
};

}  // namespace lplb::parallel
