// What the layout is given, on either device. layout_kernel.cuh has the algorithm.
#pragma once

#include "lplb/balance/inputs.h"

namespace lplb::parallel {

constexpr int32_t kNoRow = -1;

struct LayoutArguments {
  balance::Picks picks;  // their ids are slots; any other id gets kNoRow, and so does padding
  int slots;
  int32_t* rows;  // for each pick
  int32_t* ends;  // for each slot: where its rows end
};

}  // namespace lplb::parallel
