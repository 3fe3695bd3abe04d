// Leading dimensions as a broadcast batch.
#pragma once

#include <vector>

#include "common/checks.h"

namespace lplb {

// Of one problem's part.
enum class Layout { kContiguous, kAny };

// An argument whose last `core_dims` dimensions belong to one problem.
struct Operand {
  Argument argument;
  int64_t core_dims;
  Layout layout = Layout::kContiguous;  // that the kernel can read
};

// Each problem's part has the operand's layout, and starts `stride` elements after the one before.
struct FlatOperand {
  Tensor tensor;
  int64_t stride;
};

class BatchShape {
 public:
  BatchShape(const Checks& checks, std::initializer_list<Operand> operands);

  int64_t count() const { return count_; }

  // The batch's sizes, then `core`.
  std::vector<int64_t> followed_by(Sizes core) const;

  // Copies only what one stride cannot describe.
  FlatOperand flatten(const Operand& operand) const;

 private:
  std::vector<int64_t> sizes_;
  int64_t count_ = 1;
};

}  // namespace lplb
