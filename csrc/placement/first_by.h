// Choosing a few candidates for a local search.
#pragma once

#include <algorithm>
#include <vector>

namespace lplb::placement {

// The `count` items with the lowest keys, in that order.
template <class T, class Key>
std::vector<T> first_by(std::vector<T> items, size_t count, Key key) {
  count = std::min(count, items.size());
  std::ranges::partial_sort(items, items.begin() + count, {}, key);
  items.resize(count);
  return items;
}

}  // namespace lplb::placement
