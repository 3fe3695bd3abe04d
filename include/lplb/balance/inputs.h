// What the balancer's ops are given, on either device.
#pragma once

#include "lplb/balance/tables.h"
#include "lplb/common/integers.h"

namespace lplb::balance {

constexpr uint32_t kMaxCount = 0x7fffffff;

template <class Int>
LPLB_HOST_DEVICE uint32_t as_count(Int value) {
  return least<Int>(greatest<Int>(value, 0), kMaxCount);
}

// topk_ids, flattened.
struct Picks {
  Integers ids;
  int64_t rows, row_size;
  int64_t valid_rows;        // at most `rows`
  Integers valid_on_device;  // may be null; lowers valid_rows

  LPLB_HOST_DEVICE int64_t size() const { return rows * row_size; }
  LPLB_HOST_DEVICE int64_t valid_size() const {
    if (!valid_on_device.data) return valid_rows * row_size;
    return least(greatest<int64_t>(valid_on_device[0], 0), valid_rows) * row_size;
  }
};

template <class Id>
LPLB_HOST_DEVICE bool is_routed(Id id, int experts) {
  return 0 <= id && id < experts;
}

struct CountArguments {
  Picks picks;
  int experts;
  int32_t* counts;
};

struct PlanArguments {
  Shape shape;
  const void* tables;
  Integers counts;
  int64_t batch, counts_stride;
  int32_t* quotas;
};

// The counts of `rows` ranks from `first_rank` on. The other ranks have no picks.
struct CountsByRank {
  Integers counts;
  int first_rank, rows;
};

struct DispatchArguments {
  Shape shape;
  const void* tables;
  Picks picks;
  CountsByRank by_rank;
  int rank;
  void* slots;  // of the ids' type
};

}  // namespace lplb::balance
