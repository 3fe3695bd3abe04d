#include "balance/cpu.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <type_traits>

#include "common/owned.h"
#include "common/serial_team.h"
#include "lplb/balance/router.h"

namespace lplb::balance {
namespace {

constexpr SerialTeam kTeam;

Tables view_tables(const void* memory, Shape shape) {
  Arena arena(const_cast<void*>(memory));
  return Tables(arena, shape);
}

void plan(const Tables& tables, const PlanState& state) {
  clear_loads(kTeam, tables.shape, state);
  split_evenly(kTeam, tables, state, [](Slot) {});
  Planner(kTeam, tables, state).run();
}

}  // namespace

void run_on_cpu(const CountArguments& arguments) {
  auto* const counts = reinterpret_cast<uint32_t*>(arguments.counts);
  std::fill_n(counts, arguments.experts, 0);
  const int64_t valid = arguments.picks.valid_size();
  arguments.picks.ids.visit([&](auto* ids) {
    for (int64_t at = 0; at < valid; ++at)
      if (is_routed(ids[at], arguments.experts)) ++counts[ids[at]];
  });
}

void run_on_cpu(const PlanArguments& arguments) {
  const Shape shape = arguments.shape;
  const Tables tables = view_tables(arguments.tables, shape);
  torch::stable::parallel_for(0, arguments.batch, 1, [&](int64_t begin, int64_t end) {
    const Owned<PlanState> owned(shape);
    const PlanState& state = owned.arrays;
    for (int64_t index = begin; index < end; ++index) {
      for (int expert = 0; expert < shape.experts; ++expert)
        state.totals[expert] = as_count(arguments.counts[index * arguments.counts_stride + expert]);
      plan(tables, state);
      for (int slot = 0; slot < shape.slots; ++slot)
        arguments.quotas[index * shape.slots + slot] = state.quota(tables.slots[slot]);
    }
  });
}

void run_on_cpu(const DispatchArguments& arguments) {
  const Tables tables = view_tables(arguments.tables, arguments.shape);
  const Owned<PlanState> owned_state(arguments.shape);
  const Owned<Router> owned_router(arguments.shape);
  const PlanState& state = owned_state.arrays;
  const Router& router = owned_router.arrays;

  for (int expert = 0; expert < arguments.shape.experts; ++expert)
    router.add_counts(kTeam, arguments, state, expert, 0, 1);
  plan(tables, state);
  for (int edge = 0; edge < tables.header->edges; ++edge)
    router.read_own_picks(arguments, tables, edge);
  for (int split = 0; split < tables.header->splits; ++split)
    router.routes[split] = router.find_route(tables, state, arguments.rank, split);

  const int64_t valid = arguments.picks.valid_size();
  arguments.picks.ids.visit([&](auto* ids) {
    auto* const slots = static_cast<std::decay_t<decltype(*ids)>*>(arguments.slots);
    for (int64_t at = 0; at < valid; ++at) {
      const Expert expert = look_up(tables, ids[at]);
      slots[at] = expert.slot;
      if (expert.split < 0) continue;
      Route& route = router.routes[expert.split];
      slots[at] = router.slot_of(tables, expert.split, route, route.first_ordinal++);
    }
    std::fill(slots + valid, slots + arguments.picks.size(), -1);
  });
}

}  // namespace lplb::balance
