// Checks, allocation and registration of the balancer's ops. src/lplb_ext/balance/ops.py has the
// schemas.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <tuple>

#include "balance/cpu.h"
#include "balance/picks.h"
#include "common/batch.h"
#include "common/cuda_scope.h"
#include "common/tensors.h"
#include "lplb/balance/launch.h"

namespace lplb::balance {
namespace {

template <class Arguments>
void run(const Checks& checks, const Arguments& arguments, const Tensor& beside) {
  if (!beside.is_cuda()) return run_on_cpu(arguments);
  const CudaScope cuda(checks, beside);
  cuda.check(launch(arguments, cuda.device(), cuda.stream()));
}

// The ops take these as one list, in this order.
struct Options {
  int64_t ranks, experts, tile, shared_experts;
  int64_t fill_target, ranks_per_node, min_picks;
  int64_t records;                // whether _route_and_record adds this batch to the recording
  int64_t own_inbox, timeout_ms;  // an address, for the source kPeers
};

Options checked_options(const Checks& checks, Sizes given) {
  constexpr int kCount = sizeof(Options) / sizeof(int64_t);
  checks.in_range("the number of options", given.size(), kCount, kCount);
  Options options;
  std::memcpy(&options, given.data(), sizeof options);
  checks.in_range("num_ranks", options.ranks, 1, kMaxRanks);
  checks.in_range("num_experts", options.experts, 1, kMaxExperts);
  checks.in_range("tile", options.tile, 1, kMaxCount);
  checks.in_range("the fill's target", options.fill_target, 0, kMaxRanks << Fill::kTargetBits);
  checks.in_range("ranks_per_node", options.ranks_per_node, 1, options.ranks);
  checks.in_range("min_picks", options.min_picks, 0, kMaxCount);
  if (options.ranks % options.ranks_per_node)
    checks.fail("ranks_per_node needs to divide num_ranks");
  return options;
}

// Keeps a contiguous copy of a strided placement alive.
struct CheckedSetup {
  CheckedSetup(const Checks& checks, const Tensor& phy2log, Sizes given, Argument input)
      : options(checked_options(checks, given)),
        placement(packed(phy2log)),
        setup{checked_shape(checks),
              read<int64_t>(placement),
              Divisor(options.tile),
              {uint32_t(options.fill_target), Divisor(options.ranks_per_node),
               uint32_t(options.min_picks)}} {
    checks.same_device(input, {"the balancer", phy2log});
  }

  const Options options;
  const Tensor placement;
  const Setup setup;

 private:
  Shape checked_shape(const Checks& checks) const {
    const int64_t slots = placement.numel(), ranks = options.ranks;
    checks.dtype({"phy2log", placement}, {ScalarType::Long});
    checks.in_range("the number of slots", slots, std::max(ranks, options.experts), kMaxSlots);
    if (slots % ranks)
      checks.fail("there are ", slots, " slots, but needs a multiple of num_ranks, ", ranks);
    return {int(ranks), int(slots), int(options.experts)};
  }
};

Tensor count_picks(Tensor topk_ids, std::optional<Tensor> phy2log, Sizes options,
                   std::optional<Tensor> num_valid, std::optional<int64_t> max_valid) {
  constexpr Checks kChecks("Balancer.count");
  const int experts = checked_options(kChecks, options).experts;
  std::optional<CheckedSetup> hashed;
  if (phy2log) hashed.emplace(kChecks, *phy2log, options, Argument{"topk_ids", topk_ids});
  const CheckedPicks ids(kChecks, topk_ids, num_valid, max_valid);
  Tensor counts = allocate(topk_ids, {experts + hashed.has_value()}, ScalarType::Int);
  const Setup setup =
      hashed ? hashed->setup : Setup{{1, experts, experts}, nullptr, Divisor(1), {0, Divisor(1)}};
  run(kChecks, CountArguments{setup, ids.picks, write<int32_t>(counts)}, counts);
  return counts;
}

template <bool kGivesExperts>
Tensor plan_slots(Tensor counts, Tensor phy2log, Sizes options) {
  constexpr Checks kChecks(kGivesExperts ? "Balancer.place" : "Balancer.plan");
  const Operand operand{{"counts", counts}, 1};
  const CheckedSetup checked(kChecks, phy2log, options, operand.argument);
  const Shape& shape = checked.setup.shape;
  check_integers(kChecks, operand.argument);
  kChecks.last_size(operand.argument, shape.experts, "one count for each expert");
  const BatchShape batch(kChecks, {operand});
  Tensor results = allocate(counts, batch.followed_by({shape.slots}), ScalarType::Int);
  if (batch.count() == 0) return results;
  const FlatOperand flat = batch.flatten(operand);
  run(kChecks,
      PlanArguments{checked.setup, integers(flat.tensor), batch.count(), flat.stride, kGivesExperts,
                    write<int32_t>(results)},
      results);
  return results;
}

// What `counts` holds. src/lplb_ext/balance/ops.py has the same numbers.
enum Source { kOwn, kAllRanks, kWithChecksums, kPeers };

CountsByRank checked_counts(const Checks& checks, const Tensor& counts, int64_t source,
                            const Shape& shape, int rank) {
  const Argument by_rank{"counts_by_rank", counts};
  check_integers(checks, by_rank);
  if (source == kOwn) {
    checks.shape(by_rank, {shape.experts});
    return {integers(counts), rank, 1, shape.experts};
  }
  if (source == kPeers) {  // the addresses of their inboxes
    if (!counts.is_cuda()) checks.fail("exchange=\"peer\" needs a GPU");
    checks.dtype(by_rank, {ScalarType::Long}), checks.shape(by_rank, {shape.ranks});
    return {{}, 0, shape.ranks, shape.experts + 1};
  }
  // Rows with checksums come from the members of a group, who may be fewer than the ranks.
  const int stride = shape.experts + (source == kWithChecksums);
  const int rows = source == kWithChecksums
                       ? std::min<int64_t>(counts.numel() / stride, shape.ranks)
                       : shape.ranks;
  checks.shape(by_rank, {rows, stride});
  return {integers(counts), 0, rows, stride};
}

// The slots, and with kTraffic also what is sent, what is received, and the placement. `recording`
// is one tensor, or nothing.
template <bool kTraffic, class... Rows>
auto dispatch_picks(Tensor topk_ids, std::optional<Tensor> counts, int64_t source, Tensor phy2log,
                    Sizes options, int64_t rank, std::optional<Tensor> num_valid,
                    std::optional<int64_t> max_valid, Rows... recording) {
  constexpr Checks kChecks("Balancer.dispatch");
  const CheckedSetup checked(kChecks, phy2log, options, {"topk_ids", topk_ids});
  const Shape& shape = checked.setup.shape;
  kChecks.in_range("rank", rank, 0, shape.ranks - 1);
  CountsByRank by_rank{{}, 0, 0, shape.experts};
  if (counts) {
    kChecks.same_device({source == kPeers ? "the peer memory" : "counts_by_rank", *counts},
                        {"topk_ids", topk_ids});
    counts = packed(*counts);
    by_rank = checked_counts(kChecks, *counts, source, shape, rank);
  }
  const CheckedPicks ids(kChecks, topk_ids, num_valid, max_valid);

  Tensor slots = allocate(topk_ids, topk_ids.sizes(), topk_ids.scalar_type());
  DispatchArguments arguments{checked.setup,
                              ids.picks,
                              by_rank,
                              int(rank),
                              checked.options.shared_experts ? shape.experts : 0,
                              slots.mutable_data_ptr()};
  // One op both sends and waits, so that no compiler can put another call's send between the two.
  const auto launch_all = [&] {
    if (counts && source == kPeers) {
      arguments.peers = {reinterpret_cast<uint32_t*>(checked.options.own_inbox),
                         read<uint32_t*>(*counts), int(rank),
                         uint64_t(checked.options.timeout_ms) * 1'000'000};
      run(kChecks, CountArguments{checked.setup, ids.picks, nullptr, arguments.peers}, slots);
    }
    run(kChecks, arguments, slots);
  };
  if constexpr (kTraffic) {
    const auto integers_of = [&](Sizes sizes) { return allocate(slots, sizes, ScalarType::Int); };
    Tensor sent = integers_of({shape.slots}), placed = integers_of({shape.slots});
    Tensor received = integers_of({shape.ranks, shape.per_rank.value()});
    arguments.traffic = {write<int32_t>(sent), write<int32_t>(received), write<int32_t>(placed)};
    if (checked.options.records)
      arguments.recording = Recording{checked_recording(kChecks, {"the recording", recording},
                                                        {"topk_ids", topk_ids}, shape.experts)...};
    launch_all();
    return std::tuple(slots, sent, received, placed);
  } else {
    // A rank with no picks must still take part, and learn if the checksums differ.
    if (slots.numel() || source == kWithChecksums || source == kPeers) launch_all();
    return slots;
  }
}

constexpr auto route_and_record = dispatch_picks<true, Tensor>;

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("_count_picks", TORCH_BOX(&count_picks));
  library.impl("_plan_quotas", TORCH_BOX(&plan_slots<false>));
  library.impl("_place_copies", TORCH_BOX(&plan_slots<true>));
  library.impl("_dispatch_picks", TORCH_BOX(&dispatch_picks<false>));
  library.impl("_route_picks", TORCH_BOX(&dispatch_picks<true>));
  library.impl("_dispatch_among_peers", TORCH_BOX(&dispatch_picks<false>));
  library.impl("_route_among_peers", TORCH_BOX(&dispatch_picks<true>));
  library.impl("_route_and_record", TORCH_BOX(route_and_record));
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(lplb, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(lplb, CUDA, library) { implement(library); }

}  // namespace lplb::balance
