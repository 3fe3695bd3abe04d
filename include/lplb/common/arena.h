// Lays arrays of run-time sizes one after another in one piece of memory.
#pragma once

#include <cstddef>

#include "lplb/common/math.h"

namespace lplb {

class Arena {
 public:
  static constexpr int kAlignment = 16;

  // On the host, an arena without memory only measures.
  LPLB_HOST_DEVICE explicit Arena(void* memory = nullptr) : memory_(static_cast<char*>(memory)) {}

  template <class T>
  LPLB_HOST_DEVICE T* take(unsigned count) {
    const unsigned offset = used_;
    used_ += round_up(count * unsigned(sizeof(T)), kAlignment);
#ifndef __CUDA_ARCH__
    if (!memory_) return nullptr;
#endif
    return reinterpret_cast<T*>(memory_ + offset);
  }

  LPLB_HOST_DEVICE int used() const { return used_; }

 private:
  char* memory_;
  unsigned used_ = 0;
};

// For a class whose constructor takes its arrays from an arena.
template <class Arrays, class... Sizes>
size_t bytes_of(Sizes&&... sizes) {
  Arena arena;
  [[maybe_unused]] const Arrays measured(arena, sizes...);
  return arena.used();
}

}  // namespace lplb
