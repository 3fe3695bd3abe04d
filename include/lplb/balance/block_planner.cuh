// The steps of planning on one block, in shared memory.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "lplb/balance/warp_planner.cuh"
#include "lplb/common/block_team.cuh"

namespace lplb::balance {

// Every thread calls each function, in the order in which they stand here.
struct BlockPlanner {
  LPLB_HOST_DEVICE BlockPlanner(Arena& shared, Shape shape)
      : sets(shared.take<WarpPlanState>(1)),
        team(shared),
        tables(shared, shape),
        state(shared, shape) {}

  // Starts to copy the tables. Meanwhile the caller fills state.totals.
  __device__ __forceinline__ void begin(const void* global_tables) const {
    team.each(tables.bytes / 16, [&](int i) {
      __pipeline_memcpy_async(reinterpret_cast<int4*>(tables.header) + i,
                              static_cast<const int4*>(global_tables) + i, 16);
    });
    __pipeline_commit();
    clear_loads(team, tables.shape, state);
    if (threadIdx.x < kNarrow) sets->carried[threadIdx.x][0] = sets->carried[threadIdx.x][1] = 0;
  }

  // Has a barrier before and after its work.
  __device__ __forceinline__ void split() const {
    __pipeline_wait_prior(0);
    __syncthreads();
    const bool narrow = tables.header->narrow;
    split_evenly(team, tables, state, [&](Slot slot) {
      if (narrow) sets->carry(slot.node, slot.cell / kNarrowStride);
    });
    __syncthreads();
  }

  // The other warps run `meanwhile` while the first plans. Ends with a barrier.
  template <class Meanwhile>
  __device__ __forceinline__ void plan(Meanwhile meanwhile) const {
    const Header header = *tables.header;
    if (warp_id() != 0)
      meanwhile();
    else if (header.linked <= 32 && header.splits <= 32)
      WarpPlanner<1>(tables, state, *sets).run();
    else if (header.narrow)
      WarpPlanner<2>(tables, state, *sets).run();
    __syncthreads();
    if (!header.narrow) Planner<BlockTeam>(team, tables, state).run();
  }

  WarpPlanState* sets;
  BlockTeam team;
  Tables tables;
  PlanState state;
};

}  // namespace lplb::balance
