// Lays arrays of run-time sizes one after another in one piece of memory.
#pragma once

#include <cstddef>
#include <stdexcept>

#include "lplb/common/math.h"

namespace lplb {

// Where each array went, in the order in which they were taken.
struct Offsets {
  static constexpr int kMost = 72;
  unsigned of[kMost];
};

class Arena {
 public:
  static constexpr int kAlignment = 16;

  // On the host, an arena without memory only measures.
  LPLB_HOST_DEVICE explicit Arena(void* memory = nullptr) : memory_(static_cast<char*>(memory)) {}

  // A short kernel with many arrays would spend much of its time on their addresses. So the host
  // records them, and the kernel takes the same arrays from that record.
  explicit Arena(Offsets& record) : memory_(nullptr), record_(&record) {}
  LPLB_HOST_DEVICE Arena(void* memory, const Offsets& record)
      : memory_(static_cast<char*>(memory)),
        record_(const_cast<Offsets*>(&record)),
        replays_(true) {}

  template <class T>
  LPLB_HOST_DEVICE T* take(unsigned count) {
    const unsigned offset = replays_ ? record_->of[taken_++] : next_;
    next_ += round_up(count * unsigned(sizeof(T)), kAlignment);
#ifndef __CUDA_ARCH__
    if (record_) {
      if (taken_ == Offsets::kMost) throw std::length_error("too many arrays for Offsets");
      record_->of[taken_++] = offset;
    }
    if (!memory_) return nullptr;
#endif
    return reinterpret_cast<T*>(memory_ + offset);
  }

  // The arrays that `make` takes have the memory of all that are taken later.
  template <class Make>
  LPLB_HOST_DEVICE auto lend(Make make) {
    return without_advancing(make, lent_);
  }

  // The same, but only up to end_sharing().
  template <class Make>
  LPLB_HOST_DEVICE auto share(Make make) {
    return without_advancing(make, shared_);
  }
  LPLB_HOST_DEVICE void end_sharing() { next_ = max(next_, shared_); }

  LPLB_HOST_DEVICE int used() const { return max(next_, lent_); }

 private:
  template <class Make>
  LPLB_HOST_DEVICE auto without_advancing(Make make, unsigned& end) {
    const unsigned begin = next_;
    const auto arrays = make();
    end = max(end, next_), next_ = begin;
    return arrays;
  }

  char* memory_;
  Offsets* record_ = nullptr;
  bool replays_ = false;
  unsigned taken_ = 0, next_ = 0, lent_ = 0, shared_ = 0;
};

// For a class whose constructor takes its arrays from an arena.
template <class Arrays, class... Sizes>
size_t bytes_of(Sizes&&... sizes) {
  Arena arena;
  [[maybe_unused]] const Arrays measured(arena, sizes...);
  return arena.used();
}

}  // namespace lplb
