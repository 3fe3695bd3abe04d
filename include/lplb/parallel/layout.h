// What the layout is given, on either device. layout_kernel.cuh has the algorithm.
#pragma once

#include "lplb/balance/inputs.h"

namespace lplb::parallel {

constexpr int32_t kNoRow = -1;

struct LayoutArguments {
  balance::Picks picks;  // their ids are slots
  int slots;
  int slots_in_use;  // an id that is not below this gets kNoRow, and so does padding
  int32_t* rows;     // for each pick
  int32_t* ends;     // for each slot: where its rows end
  const int32_t*
      starts;  // of each slot's rows, in the place of `ends`; else they follow each other
  balance::Recording recording;  // of the slots in use, where those are the experts in order
};

}  // namespace lplb::parallel
