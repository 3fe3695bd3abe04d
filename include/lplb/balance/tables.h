// A placement, in the form that the balancer's kernels read.
//
// A "split" is an expert that several ranks hold, and an "edge" joins a split to one of them. A
// "node" is a rank, renumbered so that the "linked" ones, which have an edge, come first. Of two
// copies on one rank only the first is used: a second would move no load and halve a matrix
// product.
#pragma once

#include <cstdint>

#include "lplb/common/arena.h"

namespace lplb::balance {

constexpr int kMaxRanks = 512, kMaxExperts = 2048, kMaxSlots = 4096;

// A placement with at most this many splits and linked nodes is "narrow": one warp plans it.
constexpr int kNarrow = 64;
constexpr int kNarrowStride =
    kNarrow + 1;  // of its flows, split by split; odd, to spread the banks

// All sizes follow from these three, so a new placement fits the memory and launches of the old.
struct Shape {
  int ranks, slots, experts;

  LPLB_HOST_DEVICE int max_splits() const { return least(experts, slots - experts); }
  LPLB_HOST_DEVICE int max_edges() const { return slots - experts + max_splits(); }
  LPLB_HOST_DEVICE int max_cells() const {
    return greatest(max_edges(), least(max_splits(), kNarrow) * kNarrowStride);
  }
};

struct alignas(16) Header {
  int splits, edges, linked;
  int narrow;
};

// A "cell" is where an edge's flow is kept.
struct alignas(8) Slot {
  uint32_t expert : 12, node : 10;
  uint32_t holders : 10;  // ranks that hold the expert, or 0 for a slot that is not used
  uint16_t order, cell;   // for a split: this rank's place among them, and the edge's cell
};

struct alignas(8) Edge {
  uint32_t split : 12, node : 10, rank : 10;
  uint16_t slot, cell;
};

struct alignas(8) Split {
  uint16_t begin, end;  // its edges, in the order of their ranks
  uint32_t expert;
};

struct alignas(4) Expert {
  int16_t slot;   // its first
  int16_t split;  // or -1
};

struct Tables {
  LPLB_HOST_DEVICE Tables(Arena& arena, Shape sizes)
      : shape(sizes),
        bytes(arena.used()),
        header(arena.take<Header>(1)),
        holders(arena.take<uint64_t>(kNarrow)),
        slots(arena.take<Slot>(shape.slots)),
        splits(arena.take<Split>(shape.max_splits())),
        edges(arena.take<Edge>(shape.max_edges())),
        experts(arena.take<Expert>(shape.experts)),
        node_begin(arena.take<uint16_t>(shape.ranks + 1)),
        node_edges(arena.take<uint16_t>(shape.max_edges())) {
    bytes = arena.used() - bytes;
  }

  Shape shape;
  int bytes;  // of all the arrays, which follow each other
  Header* header;
  uint64_t* holders;  // if narrow: each split's nodes as a set
  Slot* slots;
  Split* splits;
  Edge* edges;
  Expert* experts;
  uint16_t *node_begin, *node_edges;  // each linked node's edges, in the order of their splits
};

}  // namespace lplb::balance
