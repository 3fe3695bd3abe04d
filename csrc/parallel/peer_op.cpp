// Checks and registration of the peer transport's ops.
// src/lplb_ext/parallel/transport/peer_kernels.py has the schemas. A tensor of `addresses` holds
// one area's address on each rank, which cannot be checked, and `own` is this rank's view of that
// area.
#include <torch/csrc/stable/library.h>

#include <optional>
#include <tuple>

#include "balance/picks.h"
#include "common/serial_team.h"
#include "parallel/run.h"

namespace lplb::parallel {
namespace {

constexpr Checks kChecks("transport=\"peer\"");

template <class Job>
void run_team(const Job& job, const Tensor& beside) {
  if (!beside.is_cuda()) return job(SerialTeam());
  const CudaScope cuda(kChecks, beside);
  cuda.check(launch_team(job, cuda.device(), cuda.stream()));
}

// For the steps of pool.h: half of the threads that the GPU holds, so that other streams have
// room, or fewer for a small job.
int workers_for(int64_t vectors, const Tensor& beside) {
  constexpr int kThreadsPerMultiprocessor = 1024;
  if (!beside.is_cuda()) return 1;
  const int most = CudaScope(kChecks, beside).device().multiprocessors * kThreadsPerMultiprocessor;
  return std::clamp<int64_t>(vectors, 1, most);
}

template <class T>
const T* dense(Argument argument, ScalarType dtype, const Tensor& beside) {
  kChecks.dtype(argument, {dtype}), kChecks.same_device(argument, {"the peer memory", beside});
  if (!argument.tensor.is_contiguous()) kChecks.fail(argument.name, " needs to be contiguous");
  return read<T>(argument.tensor);
}

template <class T>
T* const* table_of(const Tensor& addresses, const Tensor& beside) {
  return dense<T*>({"addresses", addresses}, ScalarType::Long, beside);
}

template <class V>
SpreadRows<V> spread(const Matrix& own, const Tensor& addresses) {
  kChecks.in_range("the rows of all ranks", own.rows * addresses.numel(), 1, kMaxRows);
  return {table_of<V>(addresses, own.tensor), Divisor(own.rows), own.columns<V>()};
}

PickRows picks_among(const Tensor& rows, const Matrix& own, const Tensor& addresses) {
  if (rows.dim() != 2) kChecks.fail("rows needs to be (tokens, k)");
  return {dense<int32_t>({"rows", rows}, ScalarType::Int, own.tensor), nullptr, rows.size(0),
          own.rows * addresses.numel(), int(rows.size(1))};
}

void meet_peers(Tensor own, Tensor addresses, int64_t rank, Tensor layer, int64_t checksum,
                int64_t timeout_ms) {
  const int ranks = addresses.numel();
  kChecks.shape({"the signals", own}, {1 + 2 * ranks}),
      kChecks.in_range("rank", rank, 0, ranks - 1);
  const Barrier barrier{.own = write<uint64_t>(own),
                        .of_rank = table_of<uint64_t>(addresses, own),
                        .layer = dense<int32_t>({"layer", layer}, ScalarType::Int, own),
                        .rank = int(rank),
                        .ranks = ranks,
                        .checksum = uint32_t(checksum),
                        .timeout_ns = uint64_t(timeout_ms) * 1'000'000};
  run_team(barrier, own);
}

std::tuple<Tensor, Tensor, Tensor> plan_peer_rows(Tensor home, Tensor for_batch, Tensor received,
                                                  Tensor addresses, int64_t rank, int64_t own_slots,
                                                  int64_t pool_size, int64_t capacity) {
  const int64_t ranks = addresses.numel(), slots = home.numel();
  kChecks.in_range("the number of slots", slots, ranks, balance::kMaxSlots);
  kChecks.in_range("rank", rank, 0, ranks - 1);
  kChecks.in_range("the number of own slots", own_slots, 1, slots / ranks);
  kChecks.in_range("the size of the pool", pool_size, 0, slots / ranks);
  kChecks.in_range("the rows of all ranks", 2 * capacity * ranks, 1, kMaxRows);
  kChecks.shape({"the batch's placement", for_batch}, {slots});
  kChecks.shape({"received", received}, {ranks, slots / ranks});
  const auto integers = [&](Sizes sizes) { return allocate(addresses, sizes, ScalarType::Int); };
  const Tensor scratch = integers({2, slots}), lent = integers({own_slots, ranks});
  const Tensor home_ends = integers({own_slots}), copy_ends = integers({pool_size});
  const PeerPlan plan{
      .shape = {int(ranks), int(slots), 1},
      .rank = int(rank),
      .own_slots = int(own_slots),
      .pool_size = int(pool_size),
      .capacity = uint32_t(capacity),
      .home = dense<int64_t>({"phy2log", home}, ScalarType::Long, addresses),
      .for_batch = dense<int32_t>({"the batch's placement", for_batch}, ScalarType::Int, addresses),
      .received = dense<int32_t>({"received", received}, ScalarType::Int, addresses),
      .first_holder = write<uint32_t>(scratch),
      .totals = write<uint32_t>(scratch) + slots,
      .starts_of_rank = table_of<int32_t>(addresses, addresses),
      .home_ends = write<int32_t>(home_ends),
      .copy_ends = write<int32_t>(copy_ends),
      .lent = write<int32_t>(lent)};
  run_team(plan, addresses);
  return {lent, home_ends, copy_ends};
}

Tensor lay_out_from(Tensor slots, Tensor starts) {
  const int64_t count = starts.numel();
  kChecks.in_range("the number of slots", count, 1, balance::kMaxSlots);
  const balance::CheckedPicks checked(kChecks, slots, std::nullopt, std::nullopt);
  const Tensor rows = allocate(slots, slots.sizes(), ScalarType::Int);
  const LayoutArguments arguments{
      .picks = checked.picks,
      .slots = int(count),
      .slots_in_use = int(count),
      .rows = write<int32_t>(rows),
      .starts = dense<int32_t>({"starts", starts}, ScalarType::Int, slots)};
  run(kChecks, arguments, slots);
  return rows;
}

void scatter_to_peers(Tensor x, Tensor rows, Tensor own, Tensor addresses,
                      std::optional<Tensor> gates, std::optional<Tensor> gate_addresses) {
  const Matrix tokens(kChecks, {"x", x}), area(kChecks, {"own", own});
  const PickRows picks = picks_among(rows, area, addresses);
  kChecks.shape({"x", x}, {picks.tokens, area.width});
  kChecks.same_dtype({"x", x}, {"own", own}), kChecks.same_device({"x", x}, {"own", own});
  GateCopy<SpreadRows> copy{};
  if (gates) {
    gates = CheckedGates(kChecks, *gates, rows.sizes(), {"x", x}).tensor;
    const int words = gates->element_size() / sizeof(uint16_t);
    const auto table = table_of<uint16_t>(gate_addresses.value(), own);
    copy = {read<uint16_t>(*gates), {table, Divisor(area.rows), words}, words};
  }
  visit_bits({&tokens, &area}, [&]<class T, int kSize>() {
    using V = Vector<T, kSize>;
    const Scatter<T, kSize, SpreadRows> step{tokens.columns<V>(), picks, tokens.to_read<V>(),
                                             spread<V>(area, addresses), copy};
    run(kChecks, step, own);
  });
}

Tensor combine_from_peers(Tensor own, Tensor addresses, Tensor rows, std::optional<Tensor> gates) {
  const Matrix area(kChecks, {"own", own});
  const PickRows picks = picks_among(rows, area, addresses);
  if (gates) gates = CheckedGates(kChecks, *gates, rows.sizes(), {"own", own}).tensor;
  const Matrix y = area.allocate_like(kChecks, picks.tokens, area.width);
  visit_real_vector(kChecks, {&area, &y}, [&]<class T, int kSize>() {
    using V = Vector<T, kSize>;
    const Combine<T, kSize, SpreadRows> step{
        y.columns<V>(), picks, spread<const V>(area, addresses),
        gates ? as_gates<T>(*gates) : Gates<T>{}, y.to_write<V>()};
    run(kChecks, step, own);
  });
  return y.tensor;
}

Lent checked_lent(const Tensor& lent, const Matrix& by_slot, const Tensor& addresses) {
  kChecks.shape({"lent", lent}, {by_slot.rows, addresses.numel()});
  return {dense<int32_t>({"lent", lent}, ScalarType::Int, by_slot.tensor), int(by_slot.rows),
          int(addresses.numel())};
}

void push_copies(Tensor weight, Tensor lent, Tensor addresses) {
  const Matrix experts(kChecks, {"weight", weight});
  visit_bits({&experts}, [&]<class T, int kSize>() {
    using V = Vector<T, kSize>;
    const int vectors = experts.columns<V>();
    const PushCopies<T, kSize> step{workers_for(vectors, weight), vectors,
                                    checked_lent(lent, experts, addresses), experts.to_read<V>(),
                                    table_of<V>(addresses, weight)};
    run(kChecks, step, weight);
  });
}

void add_gradients_of_copies(Tensor gradient, Tensor lent, Tensor addresses) {
  dense<char>({"gradient", gradient}, gradient.scalar_type(), addresses);
  const Matrix experts(kChecks, {"gradient", gradient});
  visit_real_vector(kChecks, {&experts}, [&]<class T, int kSize>() {
    using V = Vector<T, kSize>;
    const int vectors = experts.columns<V>();
    const AddGradients<T, kSize> step{workers_for(vectors, gradient), vectors,
                                      checked_lent(lent, experts, addresses), experts.to_write<V>(),
                                      table_of<const V>(addresses, gradient)};
    run(kChecks, step, gradient);
  });
}

void copy_slots_in_use(Tensor target, Tensor source, Tensor ends) {
  dense<char>({"target", target}, source.scalar_type(), source);
  kChecks.shape({"source", source}, target.sizes());
  const Matrix from(kChecks, {"source", packed(source)}), to(kChecks, {"target", target});
  kChecks.shape({"ends", ends}, {to.rows});
  visit_bits({&from, &to}, [&]<class T, int kSize>() {
    using V = Vector<T, kSize>;
    const int vectors = to.columns<V>();
    const CopySlotsInUse<T, kSize> step{workers_for(vectors, target),
                                        vectors,
                                        int(to.rows),
                                        dense<int32_t>({"ends", ends}, ScalarType::Int, target),
                                        read<V>(from.tensor),
                                        write<V>(target)};
    run(kChecks, step, target);
  });
}

// `target` has the rows of `home`, and then those of `copies`, which may be none.
void copy_rows_in_use(Tensor target, Tensor home, Tensor home_ends, Tensor copies,
                      Tensor copy_ends) {
  const Matrix first(kChecks, {"home", packed(home)}), second(kChecks, {"copies", packed(copies)});
  const Matrix to(kChecks, {"target", target});
  dense<char>({"target", target}, home.scalar_type(), home);
  dense<char>({"target", target}, copies.scalar_type(), copies);
  kChecks.shape({"target", target}, {first.rows + second.rows, first.width});
  kChecks.shape({"copies", copies}, {second.rows, first.width});
  const auto last_end = [&](const Matrix& part, const Tensor& ends) {
    return part.rows ? checked_last_end(kChecks, ends, {"target", target}) : nullptr;
  };
  visit_bits({&first, &second, &to}, [&]<class T, int kSize>() {
    using V = Vector<T, kSize>;
    const int64_t vectors = to.columns<V>();
    const CopyRowsInUse<T, kSize> step{
        workers_for(vectors * first.rows, target),
        vectors,
        {{read<V>(first.tensor), first.rows, last_end(first, home_ends)},
         {read<V>(second.tensor), second.rows, last_end(second, copy_ends)}},
        write<V>(target)};
    run(kChecks, step, target);
  });
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("_meet_peers", TORCH_BOX(&meet_peers));
  library.impl("_plan_peer_rows", TORCH_BOX(&plan_peer_rows));
  library.impl("_lay_out_from", TORCH_BOX(&lay_out_from));
  library.impl("_scatter_to_peers", TORCH_BOX(&scatter_to_peers));
  library.impl("_combine_from_peers", TORCH_BOX(&combine_from_peers));
  library.impl("_push_copies", TORCH_BOX(&push_copies));
  library.impl("_add_gradients_of_copies", TORCH_BOX(&add_gradients_of_copies));
  library.impl("_copy_slots_in_use", TORCH_BOX(&copy_slots_in_use));
  library.impl("_copy_rows_in_use", TORCH_BOX(&copy_rows_in_use));
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(lplb, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(lplb, CUDA, library) { implement(library); }

}  // namespace lplb::parallel
