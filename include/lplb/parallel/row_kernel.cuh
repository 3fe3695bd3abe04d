// Runs a step of rows.h or activation.h over all of its items and columns.
//
// The steps only stream memory, so a thread takes one vector, and neighbouring threads take
// neighbouring columns. A step that sums gets a block for each item instead.
// Invariant: which thread adds which column depends on the width alone, so a sum has the same bits
// on every run.
#pragma once

#include "lplb/common/divisor.h"
#include "lplb/common/launch.cuh"
#include "lplb/common/reduce.cuh"
#include "lplb/parallel/launch.h"

namespace lplb::parallel {

constexpr int kRowThreads = 128;

// A wide item takes several blocks, and narrow items share one.
template <class Step>
struct RowParams {
  Step step;
  int64_t items;
  int lane_bits;  // an item has 2^lane_bits threads in a block
  Divisor blocks_per_item;
};

// Element is the first argument so that .ci/check-kernels can tell which kernels may use float64.
template <class Element, class Step>
__global__ __launch_bounds__(kRowThreads) void row_kernel(
    const __grid_constant__ RowParams<Step> params) {
  const uint32_t group = params.blocks_per_item.floor(blockIdx.x);
  const uint32_t part = blockIdx.x - group * params.blocks_per_item.value();
  const int64_t item = (int64_t(group) * kRowThreads + threadIdx.x) >> params.lane_bits;
  const int column = part * kRowThreads + (threadIdx.x & ((1 << params.lane_bits) - 1));
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (item < params.items && column < params.step.columns) params.step(item, column);
}

template <class Element, class Step>
__global__ __launch_bounds__(kRowThreads) void summing_kernel(const __grid_constant__ Step step) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  Wide<Element> sum = 0;
  for (int column = threadIdx.x; column < step.columns; column += blockDim.x)
    sum += step(blockIdx.x, column);
  reduce_block(Sum{}, &shared_memory(), blockDim.x / 32, sum);
  if (threadIdx.x == 0) step.finish(blockIdx.x, sum);
}

template <class Step>
cudaError_t launch_step(const Step& step, const Device& device, cudaStream_t stream) {
  using Element = typename Step::Element;
  const int columns = max(step.columns, 1), lanes = min(columns, kRowThreads);
  if constexpr (Summing<Step>) {
    const Grid grid{step.items(), round_up(lanes, 32), kRowThreads / 32 * sizeof(Wide<Element>)};
    return lplb::launch<summing_kernel<Element, Step>>(grid, device, stream, step);
  } else {
    const int lane_bits = bit_width(unsigned(lanes - 1));
    const int blocks_per_item = ceil_div(columns, kRowThreads);
    const int64_t blocks = ceil_div(step.items(), kRowThreads >> lane_bits) * blocks_per_item;
    if (blocks > kMaxBlocks) return cudaErrorInvalidConfiguration;
    const RowParams<Step> params{step, step.items(), lane_bits, Divisor(blocks_per_item)};
    return lplb::launch<row_kernel<Element, Step>>({blocks, kRowThreads, 0}, device, stream,
                                                   params);
  }
}

}  // namespace lplb::parallel
