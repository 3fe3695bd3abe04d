// An object that takes its arrays from an arena, with zeroed host memory of its own.
#pragma once

#include <vector>

#include "lplb/common/arena.h"

namespace lplb {

template <class Arrays>
class Owned {
  static_assert(__STDCPP_DEFAULT_NEW_ALIGNMENT__ >= Arena::kAlignment);

  std::vector<char> memory_;
  Arena arena_;

 public:
  template <class... Arguments>
  explicit Owned(Arguments&... arguments)
      : memory_(bytes_of<Arrays>(arguments...)),
        arena_(memory_.data()),
        arrays(arena_, arguments...) {}

  Arrays arrays;
};

}  // namespace lplb
