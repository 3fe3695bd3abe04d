// Deals weighted items into packs that all hold equally many.
#pragma once

#include <cstddef>
#include <vector>

namespace lplb::placement {

struct Item {
  int id;
  double weight;
};

// Heaviest first. Equal weights keep their order.
void sort_by_weight(std::vector<Item>& items);

class Packing {
 public:
  Packing(int packs, int capacity);

  // even_out() leaves such an item where it is. Call before fill().
  void pin(Item item, int pack);

  // Each item, heaviest first, goes to the lightest pack with room.
  void fill(const std::vector<Item>& items);

  // Cuts the items, in their order, into bands, and gives each pack one item of each band.
  void fill_in_bands(const std::vector<Item>& items);

  // Swaps items between packs while that brings their loads closer.
  void even_out();

  const std::vector<Item>& items(int pack) const { return packs_[pack].items; }
  double load(int pack) const { return packs_[pack].load; }

 private:
  struct Pack {
    std::vector<Item> items;
    size_t pinned = 0;  // the leading items
    double load = 0;
  };

  void fill_up_to(size_t size, std::vector<Item> items);
  bool relieve(Pack& heavy);

  std::vector<Pack> packs_;
  const size_t capacity_;
  bool in_bands_ = false;  // the items at one position in all packs are then a band
};

}  // namespace lplb::placement
