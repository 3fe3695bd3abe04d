// Checks, allocation and registration of the balancer's ops. src/lplb_ext/balance/ops.py has the
// schemas.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "balance/cpu.h"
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
  cuda.check(launch(arguments, cuda.stream()));
}

void check_integers(const Checks& checks, Argument argument) {
  checks.dtype(argument, {ScalarType::Int, ScalarType::Long});
}

Integers integers(const Tensor& contiguous) {
  return {contiguous.const_data_ptr(), contiguous.scalar_type() == ScalarType::Long};
}

// Saves the trip through the dispatcher when there is nothing to copy.
Tensor packed(const Tensor& tensor) {
  return tensor.is_contiguous() ? tensor : torch::stable::contiguous(tensor);
}

Shape checked_shape(const Checks& checks, int64_t ranks, int64_t slots, int64_t experts) {
  checks.in_range("num_ranks", ranks, 1, kMaxRanks);
  checks.in_range("num_experts", experts, 1, kMaxExperts);
  checks.in_range("the number of slots", slots, std::max(ranks, experts), kMaxSlots);
  if (slots % ranks)
    checks.fail("there are ", slots, " slots, but needs a multiple of num_ranks, ", ranks);
  return {int(ranks), int(slots), int(experts)};
}

int64_t table_size(Shape shape) {
  Arena arena;
  return Tables(arena, shape).bytes / sizeof(int32_t);
}

const void* checked_tables(const Checks& checks, const Tensor& tables, Shape shape,
                           Argument input) {
  checks.same_device(input, {"the balancer", tables});
  checks.dtype({"tables", tables}, {ScalarType::Int});
  checks.shape({"tables", tables}, {table_size(shape)});
  const void* const data = tables.const_data_ptr();
  if (!tables.is_contiguous() || reinterpret_cast<uintptr_t>(data) % Arena::kAlignment)
    checks.fail("tables is a view, but needs to be the tensor that the balancer made");
  return data;
}

// Keeps a contiguous copy of strided ids alive.
struct CheckedPicks {
  CheckedPicks(const Checks& checks, const Tensor& topk_ids, const std::optional<Tensor>& num_valid,
               std::optional<int64_t> max_valid) {
    check_integers(checks, {"topk_ids", topk_ids});
    const int64_t rows = topk_ids.dim() ? topk_ids.size(0) : 1;
    if (max_valid.value_or(0) < 0)
      checks.fail("num_valid is ", *max_valid, ", but needs to be at least 0");
    if (num_valid) {
      checks.same_device({"num_valid", *num_valid}, {"topk_ids", topk_ids});
      check_integers(checks, {"num_valid", *num_valid});
      if (num_valid->numel() != 1)
        checks.fail("num_valid has shape ", describe(num_valid->sizes()),
                    ", but needs one element");
    }
    ids = packed(topk_ids);
    picks = {integers(*ids), rows, rows ? topk_ids.numel() / rows : 0,
             std::min(max_valid.value_or(rows), rows),
             num_valid ? integers(*num_valid) : Integers{}};
  }

  std::optional<Tensor> ids;
  Picks picks;
};

Tensor placement_tables(Tensor phy2log, int64_t ranks, int64_t experts) {
  constexpr Checks kChecks("Balancer");
  kChecks.dtype({"phy2log", phy2log}, {ScalarType::Long});
  const Shape shape = checked_shape(kChecks, ranks, phy2log.numel(), experts);
  phy2log = packed(phy2log);
  // Balancer has refused these with better messages. This guards the memory of any other caller.
  std::vector<bool> held(experts);
  for (int slot = 0; slot < shape.slots; ++slot) {
    const int64_t expert = read<int64_t>(phy2log)[slot];
    kChecks.in_range("an entry of phy2log", expert, -1, experts - 1);
    if (expert >= 0) held[expert] = true;
  }
  if (std::count(held.begin(), held.end(), false)) kChecks.fail("an expert has no slot");

  Tensor tables = allocate(phy2log, {table_size(shape)}, ScalarType::Int);
  std::fill_n(write<int32_t>(tables), tables.numel(), 0);
  Arena arena(tables.mutable_data_ptr());
  build_tables(read<int64_t>(phy2log), Tables(arena, shape));
  return tables;
}

Tensor count_picks(Tensor topk_ids, int64_t experts, std::optional<Tensor> num_valid,
                   std::optional<int64_t> max_valid) {
  constexpr Checks kChecks("Balancer.count");
  kChecks.in_range("num_experts", experts, 1, kMaxExperts);
  const CheckedPicks checked(kChecks, topk_ids, num_valid, max_valid);
  Tensor counts = allocate(topk_ids, {experts}, ScalarType::Int);
  run(kChecks, CountArguments{checked.picks, int(experts), write<int32_t>(counts)}, counts);
  return counts;
}

Tensor plan_quotas(Tensor counts, Tensor tables, int64_t ranks, int64_t slots, int64_t experts) {
  constexpr Checks kChecks("Balancer.plan");
  const Shape shape = checked_shape(kChecks, ranks, slots, experts);
  const Operand operand{{"counts", counts}, 1};
  const void* const table_data = checked_tables(kChecks, tables, shape, operand.argument);
  check_integers(kChecks, operand.argument);
  kChecks.last_size(operand.argument, experts, "one count for each expert");
  const BatchShape batch(kChecks, {operand});
  Tensor quotas = allocate(counts, batch.followed_by({slots}), ScalarType::Int);
  if (batch.count() == 0) return quotas;
  const FlatOperand flat = batch.flatten(operand);
  run(kChecks,
      PlanArguments{shape, table_data, integers(flat.tensor), batch.count(), flat.stride,
                    write<int32_t>(quotas)},
      quotas);
  return quotas;
}

// With `alone`, the counts are this rank's, and the other ranks have no picks.
Tensor dispatch_picks(Tensor topk_ids, Tensor counts, Tensor tables, int64_t ranks, int64_t slots,
                      int64_t experts, int64_t rank, bool alone, std::optional<Tensor> num_valid,
                      std::optional<int64_t> max_valid) {
  constexpr Checks kChecks("Balancer.dispatch");
  const Shape shape = checked_shape(kChecks, ranks, slots, experts);
  const void* const table_data = checked_tables(kChecks, tables, shape, {"topk_ids", topk_ids});
  const Argument by_rank{"counts_by_rank", counts};
  kChecks.same_device(by_rank, {"topk_ids", topk_ids});
  check_integers(kChecks, by_rank);
  if (alone)
    kChecks.shape(by_rank, {experts});
  else
    kChecks.shape(by_rank, {ranks, experts});
  kChecks.in_range("rank", rank, 0, ranks - 1);
  const CheckedPicks checked(kChecks, topk_ids, num_valid, max_valid);

  Tensor result = allocate(topk_ids, topk_ids.sizes(), topk_ids.scalar_type());
  if (result.numel() == 0) return result;
  const Tensor rows = packed(counts);
  const CountsByRank counts_by_rank{integers(rows), alone ? int(rank) : 0, alone ? 1 : shape.ranks};
  run(kChecks,
      DispatchArguments{shape, table_data, checked.picks, counts_by_rank, int(rank),
                        result.mutable_data_ptr()},
      result);
  return result;
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("_count_picks", TORCH_BOX(&count_picks));
  library.impl("_plan_quotas", TORCH_BOX(&plan_quotas));
  library.impl("_dispatch_picks", TORCH_BOX(&dispatch_picks));
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(lplb, CPU, library) {
  implement(library);
  library.impl("_placement_tables", TORCH_BOX(&placement_tables));
}
STABLE_TORCH_LIBRARY_IMPL(lplb, CUDA, library) { implement(library); }

}  // namespace lplb::balance
