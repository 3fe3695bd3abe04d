#include "common/batch.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <limits>
#include <optional>

#include "common/tensors.h"

namespace lplb {
namespace {

constexpr int64_t kMaxCount = std::numeric_limits<int32_t>::max();  // the blocks of one launch

Sizes leading_sizes(const Operand& operand) {
  const Sizes sizes = operand.argument.tensor.sizes();
  return sizes.slice(0, sizes.size() - operand.core_dims);
}

std::optional<int64_t> single_stride(const Tensor& tensor, const Operand& operand, Sizes batch) {
  const Sizes sizes = tensor.sizes(), strides = tensor.strides();
  int64_t d = sizes.size() - 1;
  for (int64_t dense = 1, left = operand.core_dims; left--; dense *= sizes[d--])
    if (operand.layout == Layout::kContiguous && sizes[d] != 1 && strides[d] != dense)
      return std::nullopt;
  int64_t stride = 0, problems = 1;
  for (size_t b = batch.size(); b--; problems *= batch[b], --d) {
    const int64_t here = d >= 0 && sizes[d] != 1 ? strides[d] : 0;
    if (problems == 1) stride = here;
    if (batch[b] != 1 && here != stride * problems) return std::nullopt;
  }
  return stride;
}

}  // namespace

BatchShape::BatchShape(const Checks& checks, std::initializer_list<Operand> operands) {
  for (const Operand& operand : operands) {
    const Sizes leading = leading_sizes(operand);
    std::vector<int64_t> joint = sizes_;
    if (leading.size() > joint.size())
      joint.insert(joint.begin(), leading.size() - joint.size(), 1);
    auto size = joint.end() - leading.size();
    for (const int64_t mine : leading) {
      if (*size == 1) *size = mine;
      if (mine != 1 && mine != *size)
        checks.fail(operand.argument.name, " has batch shape ", describe(leading),
                    ", but needs one that broadcasts with ", describe(sizes_));
      ++size;
    }
    sizes_ = std::move(joint);
  }
  // Saturates, since expanded views can have sizes whose product overflows.
  for (const int64_t size : sizes_)
    count_ = std::min(count_ * std::min(size, kMaxCount + 1), kMaxCount + 1);
  if (count_ > kMaxCount)
    checks.fail("the batch has shape ", describe(sizes_), ", but the limit is ", kMaxCount,
                " problems");
}

std::vector<int64_t> BatchShape::followed_by(Sizes core) const {
  std::vector<int64_t> sizes = sizes_;
  sizes.insert(sizes.end(), core.begin(), core.end());
  return sizes;
}

FlatOperand BatchShape::flatten(const Operand& operand) const {
  Tensor tensor = operand.argument.tensor;
  auto stride = single_stride(tensor, operand, sizes_);
  if (!stride) {
    tensor = torch::stable::contiguous(tensor);
    stride = single_stride(tensor, operand, sizes_);
  }
  if (stride) return {tensor, *stride};
  const Sizes core = tensor.sizes().slice(tensor.dim() - operand.core_dims);
  Tensor expanded = allocate(tensor, followed_by(core), tensor.scalar_type());
  torch::stable::copy_(expanded, tensor);
  return {expanded, expanded.numel() / count_};
}

}  // namespace lplb
