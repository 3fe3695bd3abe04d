// Placement's ops: groups go to nodes, and each node is placed on its own.
// src/lplb_ext/placement/rebalance.py has the schemas, and explains bad arguments to users.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <numeric>

#include "common/tensors.h"
#include "lplb/balance/inputs.h"
#include "placement/methods.h"
#include "placement/packing.h"

namespace lplb::placement {
namespace {

constexpr Checks kChecks("rebalance_experts");

template <class Method>
Tensor place(const Tensor& weight, int64_t slots, int64_t groups, int64_t nodes, int64_t ranks,
             Method method) {
  kChecks.dtype({"weight", weight}, {ScalarType::Double});
  kChecks.min_dims({"weight", weight}, 2, "(layers, experts)");
  const int64_t layers = weight.size(0), experts = weight.size(1);
  kChecks.in_range("num_replicas", slots, experts, balance::kMaxSlots);
  if (std::min({experts, groups, nodes, ranks}) < 1 || experts % groups || groups % nodes ||
      ranks % nodes || slots % ranks)
    kChecks.fail("the sizes do not divide each other");

  const Tensor packed = torch::stable::contiguous(weight);
  Tensor result = allocate(weight, {layers, slots}, ScalarType::Long);
  int64_t* next = write<int64_t>(result);
  const int size = experts / groups;
  for (int64_t layer = 0; layer < layers; ++layer) {
    const double* weights = read<double>(packed) + layer * experts;
    std::vector<Item> items;
    for (int group = 0; group < groups; ++group)
      items.push_back({group, std::reduce(weights + group * size, weights + (group + 1) * size)});
    Packing packing(nodes, groups / nodes);
    packing.fill(items);

    for (int index = 0; index < nodes; ++index) {
      Node node{{}, int(ranks / nodes), int(slots / nodes)};
      const std::vector<Item>& mine = packing.items(index);
      for (const Item group : mine)
        node.weights.insert(node.weights.end(), weights + group.id * size,
                            weights + (group.id + 1) * size);
      for (const int expert : method(node)) *next++ = mine[expert / size].id * size + expert % size;
    }
  }
  return result;
}

Tensor greedy_placement(Tensor weight, int64_t slots, int64_t groups, int64_t nodes, int64_t ranks,
                        bool keep_twins) {
  return place(weight, slots, groups, nodes, ranks, [&](const Node& node) {
    std::vector<int> phy2log = place_greedily(node);
    if (!keep_twins) replace_twins(node, phy2log);
    return phy2log;
  });
}

Tensor linked_placement(Tensor weight, int64_t slots, int64_t groups, int64_t nodes, int64_t ranks,
                        bool scatter) {
  return place(weight, slots, groups, nodes, ranks,
               [&](const Node& node) { return place_linked(node, scatter); });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(lplb, CPU, library) {
  library.impl("_greedy_placement", TORCH_BOX(&greedy_placement));
  library.impl("_linked_placement", TORCH_BOX(&linked_placement));
}

}  // namespace lplb::placement
