// Builds a placement's tables.
#include <vector>

#include "balance/cpu.h"

namespace lplb::balance {

void build_tables(const int64_t* phy2log, const Tables& tables) {
  const Shape shape = tables.shape;
  const auto rank_of = [&](int slot) -> uint32_t { return slot / (shape.slots / shape.ranks); };

  std::vector<std::vector<uint16_t>> used_slots(shape.experts);  // one for each holder
  for (int slot = 0; slot < shape.slots; ++slot) {
    if (phy2log[slot] < 0) continue;
    auto& slots = used_slots[phy2log[slot]];
    if (slots.empty() || rank_of(slots.back()) != rank_of(slot)) slots.push_back(slot);
  }

  Header& header = *tables.header;
  std::vector<int> degree(shape.ranks);
  for (const auto& slots : used_slots) {
    if (slots.size() < 2) continue;
    ++header.splits;
    for (const int slot : slots) header.linked += degree[rank_of(slot)]++ == 0;
  }
  header.narrow = header.splits <= kNarrow && header.linked <= kNarrow;

  std::vector<uint32_t> node_of(shape.ranks);
  for (int rank = 0, linked = 0, other = header.linked; rank < shape.ranks; ++rank) {
    const int node = node_of[rank] = degree[rank] ? linked++ : other++;
    if (degree[rank]) tables.node_begin[node + 1] = tables.node_begin[node] + degree[rank];
  }

  std::vector<int> next_of_node(tables.node_begin, tables.node_begin + header.linked);
  uint32_t split = 0;
  for (uint32_t expert = 0; expert < used_slots.size(); ++expert) {
    const auto& slots = used_slots[expert];
    const uint32_t holders = slots.size();
    if (holders == 1) {
      tables.experts[expert] = {int16_t(slots[0]), -1};
      tables.slots[slots[0]] = {expert, node_of[rank_of(slots[0])], 1, 0, 0};
      continue;
    }
    tables.experts[expert] = {int16_t(slots[0]), int16_t(split)};
    tables.splits[split] = {uint16_t(header.edges), uint16_t(header.edges + holders), expert};
    for (uint16_t order = 0; order < holders; ++order) {
      const uint16_t slot = slots[order], edge = header.edges++;
      const uint32_t rank = rank_of(slot), node = node_of[rank];
      const uint16_t cell = header.narrow ? split * kNarrowStride + node : edge;
      tables.slots[slot] = {expert, node, holders, order, cell};
      tables.edges[edge] = {split, node, rank, slot, cell};
      tables.node_edges[next_of_node[node]++] = edge;
      if (header.narrow) tables.holders[split] |= uint64_t(1) << node;
    }
    ++split;
  }
}

}  // namespace lplb::balance
