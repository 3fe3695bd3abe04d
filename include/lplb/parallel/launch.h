// Launchers of the layer's kernels: one launch each, and no workspace.
#pragma once

#include <cuda_runtime_api.h>

#include "lplb/common/device.h"
#include "lplb/parallel/activation.h"
#include "lplb/parallel/rows.h"

namespace lplb::parallel {

// A step that adds up a number over each item's columns.
template <class Step>
concept Summing = requires(const Step step) { step.finish(0, 0); };

cudaError_t launch(const LayoutArguments& arguments, const Device& device, cudaStream_t stream);

// For the steps of rows.h and activation.h, with at least one item.
template <class Step>
cudaError_t launch_step(const Step& step, const Device& device, cudaStream_t stream);

}  // namespace lplb::parallel
