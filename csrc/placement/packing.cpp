#include "placement/packing.h"

#include <algorithm>

namespace lplb::placement {

void sort_by_weight(std::vector<Item>& items) {
  std::ranges::stable_sort(items, std::greater(), &Item::weight);
}

Packing::Packing(int packs, int capacity) : packs_(packs), capacity_(capacity) {}

void Packing::pin(Item item, int pack) {
  packs_[pack].items.push_back(item);
  packs_[pack].load += item.weight;
  ++packs_[pack].pinned;
}

void Packing::fill(const std::vector<Item>& items) { fill_up_to(capacity_, items); }

void Packing::fill_in_bands(const std::vector<Item>& items) {
  in_bands_ = true;
  auto next = items.begin();
  for (size_t size = 1; size <= capacity_; ++size) {
    const auto open =
        std::ranges::count_if(packs_, [&](const Pack& pack) { return pack.items.size() < size; });
    fill_up_to(size, {next, next + open});
    next += open;
  }
}

void Packing::fill_up_to(size_t size, std::vector<Item> items) {
  sort_by_weight(items);
  for (const Item item : items) {
    Pack& lightest = *std::ranges::min_element(packs_, {}, [&](const Pack& pack) {
      return std::pair(pack.items.size() >= size, pack.load);
    });
    lightest.items.push_back(item);
    lightest.load += item.weight;
  }
}

void Packing::even_out() {
  constexpr int kMaxPasses = 12;  // later ones gain far less than the load drifts
  bool changed = true;
  for (int pass = 0; changed && pass < kMaxPasses; ++pass) {
    changed = false;
    for (Pack& pack : packs_) changed |= relieve(pack);
  }
}

// Makes the swap with a lighter pack that lowers the sum of the squared loads most.
bool Packing::relieve(Pack& heavy) {
  double best_gain = 0;
  Pack* partner = nullptr;
  Item *given = nullptr, *taken = nullptr;
  for (Pack& light : packs_) {
    const double gap = heavy.load - light.load;
    if (gap <= 0 || gap * gap <= 4 * best_gain) continue;
    for (size_t i = heavy.pinned; i < heavy.items.size(); ++i)
      for (size_t j = std::max(light.pinned, in_bands_ ? i : 0);
           j < (in_bands_ ? i + 1 : capacity_); ++j) {
        const double moved = heavy.items[i].weight - light.items[j].weight;
        if (const double gain = moved * (gap - moved); gain > best_gain)
          best_gain = gain, partner = &light, given = &heavy.items[i], taken = &light.items[j];
      }
  }
  if (!partner) return false;
  const double moved = given->weight - taken->weight;
  heavy.load -= moved, partner->load += moved;
  std::swap(*given, *taken);
  return true;
}

}  // namespace lplb::placement
