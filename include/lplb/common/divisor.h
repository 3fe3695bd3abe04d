// Division by a number that the host knows, as one multiplication. Exact below 2^31.
#pragma once

#include <bit>
#include <cstdint>

#include "lplb/common/math.h"

namespace lplb {

class Divisor {
 public:
  explicit Divisor(int value)
      : value_(value),
        shift_(31 + std::bit_width(value_ - 1)),
        factor_(ceil_div(uint64_t(1) << shift_, value)) {}

  LPLB_HOST_DEVICE uint32_t value() const { return value_; }
  LPLB_HOST_DEVICE uint32_t floor(uint32_t number) const {
    return uint64_t(number) * factor_ >> shift_;
  }
  LPLB_HOST_DEVICE uint32_t ceil(uint32_t number) const {
    return number ? floor(number - 1) + 1 : 0;
  }

 private:
  uint32_t value_, shift_, factor_;
};

}  // namespace lplb
