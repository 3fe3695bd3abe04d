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

// One worker's part of a copy of `count` vectors.
template <class V>
LPLB_HOST_DEVICE void copy_share(V* target, const V* source, int64_t count, int worker,
                                 int workers) {
  constexpr int kInFlight = 4;
  LPLB_ROLLED
  for (int64_t first = worker; first < count; first += kInFlight * workers) {
    V values[kInFlight] = {};
    LPLB_UNROLLED
    for (int k = 0; k < kInFlight; ++k)
      if (first + k * workers < count) values[k] = source[first + k * workers];
    LPLB_UNROLLED
    for (int k = 0; k < kInFlight; ++k)
      if (first + k * workers < count) target[first + k * workers] = values[k];
  }
}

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

// Writes each lent expert to its borrowers' pools.
template <class T, int kSize>
struct PushCopies {
  using Element = T;
  using V = Vector<T, kSize>;

  int64_t items() const { return 1; }

  LPLB_HOST_DEVICE void operator()(int64_t, int worker) const {
    for (int slot = 0; slot < lent.slots; ++slot) {
      for (int rank = 0; rank < lent.ranks; ++rank)
        if (const int place = lent.pool_place(slot, rank); place >= 0)
          copy_share(pools[rank] + place * vectors, weight[slot], vectors, worker, columns);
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

// Of a matrix with a row for each slot, the rows of the slots that have picks.
template <class T, int kSize>
struct CopySlotsInUse {
  using Element = T;
  using V = Vector<T, kSize>;

  int64_t items() const { return 1; }

  LPLB_HOST_DEVICE void operator()(int64_t, int worker) const {
    for (int slot = 0; slot < slots; ++slot)
      if (ends[slot] > (slot ? ends[slot - 1] : 0))
        copy_share(target + slot * vectors, source + slot * vectors, vectors, worker, columns);
  }

  int columns;
  int64_t vectors;
  int slots;
  const int32_t* ends;
  const V* source;
  V* target;
};

// Of a rank's two parts, the rows that picks have. In `target`, the second follows the first.
template <class T, int kSize>
struct CopyRowsInUse {
  using Element = T;
  using V = Vector<T, kSize>;

  struct Part {
    LPLB_HOST_DEVICE int64_t in_use() const { return last_end ? min<int64_t>(*last_end, rows) : 0; }

    const V* source;
    int64_t rows;
    const int32_t* last_end;
  };

  int64_t items() const { return 1; }

  LPLB_HOST_DEVICE void operator()(int64_t, int worker) const {
    const int64_t at_home = parts[0].in_use() * vectors, on_copies = parts[1].in_use() * vectors;
    copy_share(target, parts[0].source, at_home, worker, columns);
    copy_share(target + parts[0].rows * vectors, parts[1].source, on_copies, worker, columns);
  }

  int columns;
  int64_t vectors;  // of one row
  Part parts[2];
  V* target;
};

}  // namespace lplb::parallel
