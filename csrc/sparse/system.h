// One matrix in cuDSS, on raw pointers. The caller keeps their memory alive, makes the device
// current, and makes one call at a time.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "sparse/library.h"

namespace lplb::sparse {

using Address = uintptr_t;  // of device memory, or a stream

// One of cuDSS's objects, with the call that destroys it.
template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, std::function<void(Handle)>>;

template <class Handle, class Create, class Destroy>
Owned<Handle> own(Create create, Destroy destroy) {
  Handle handle = nullptr;
  check(create(&handle), "set-up");
  return {handle, destroy};
}

// Square and whole, with int32 indices, no duplicates, and rows in order.
struct Matrix {
  int n, entries;
  Address offsets, columns, values;
  int value_type, type;  // a cudaDataType_t and a CUDSS_MTYPE
};

// All that cuDSS is told about a matrix. It needs no GPU.
class Description {
 public:
  Description(const Library& cudss, const Matrix& matrix, bool pivots_globally,
              bool hybrid_execution, bool hybrid_memory)
      : cudss(cudss),
        matrix_(matrix),
        config(own<cudssConfig*>(cudss.ConfigCreate, cudss.ConfigDestroy)) {
    // Matching is on by default in 1.0. It would tie the analysis to the first values.
    set(CUDSS_CONFIG_MATCHING_ALG, CUDSS_MATCHING_ALG_NONE);
    if (pivots_globally) set(CUDSS_CONFIG_REORDERING_ALG, CUDSS_REORDERING_ALG_COLAMD);
    set(CUDSS_CONFIG_HYBRID_EXECUTE_MODE, int(hybrid_execution));
    set(CUDSS_CONFIG_HYBRID_MEMORY_MODE, int(hybrid_memory));
    sparse = own<cudssMatrix*>(
        [&](cudssMatrix** made) {
          return cudss.MatrixCreateCsr(
              made, matrix.n, matrix.n, matrix.entries, pointer(matrix.offsets), nullptr,
              pointer(matrix.columns), pointer(matrix.values), CUDA_R_32I, CUDA_R_32I,
              matrix.value_type, matrix.type, CUDSS_MVIEW_FULL, CUDSS_BASE_ZERO);
        },
        cudss.MatrixDestroy);
  }

  template <class T>
  void set(int parameter, T value) const {
    check(cudss.ConfigSet(config.get(), parameter, &value, sizeof value), "set-up");
  }

  // Column by column, which is the only order that cuDSS takes.
  Owned<cudssMatrix*> dense(Address values, int64_t columns) const {
    return own<cudssMatrix*>(
        [&](cudssMatrix** made) {
          return cudss.MatrixCreateDn(made, matrix_.n, columns, matrix_.n, pointer(values),
                                      matrix_.value_type, CUDSS_LAYOUT_COL_MAJOR);
        },
        cudss.MatrixDestroy);
  }

  const Library& cudss;

 private:
  static void* pointer(Address address) { return reinterpret_cast<void*>(address); }

  const Matrix matrix_;

 public:
  Owned<cudssConfig*> config;
  Owned<cudssMatrix*> sparse;
};

struct Allocator {
  std::function<Address(size_t bytes, Address stream)> allocate;
  std::function<void(Address memory, Address stream)> free;
};

class System {
 public:
  // Every phase runs on `stream`: after the analysis, cuDSS 0.8 ignores a new one and reports
  // success. The phases before the solve want an `x` and a `b`, too, of one column each.
  System(const Description& description, Address stream, Allocator allocator,
         const std::optional<std::string>& threading_layer, Address x, Address b)
      : cudss_(description.cudss),
        description_(description),
        allocator_(std::move(allocator)),
        x_(description.dense(x, 1)),
        b_(description.dense(b, 1)),
        handle_(own<cudssContext*>(cudss_.Create, cudss_.Destroy)) {
    check(cudss_.SetStream(handle_.get(), reinterpret_cast<cudaStream_t>(stream)), "set-up");
    const MemoryHandler handler{this, allocate, free, "torch"};
    check(cudss_.SetDeviceMemHandler(handle_.get(), &handler), "set-up");
    if (threading_layer)
      check(cudss_.SetThreadingLayer(handle_.get(), threading_layer->c_str()), "threading layer");
    data_ =
        own<cudssData*>([&](cudssData** made) { return cudss_.DataCreate(handle_.get(), made); },
                        [this](cudssData* data) { cudss_.DataDestroy(handle_.get(), data); });
  }
  System(const System&) = delete;

  void analyse() { execute(CUDSS_PHASE_ANALYSIS, "analysis", x_, b_); }

  // After the analysis. Returns the limit that holds: at least cuDSS's minimum.
  int64_t limit_memory(int64_t bytes) {
    bytes = std::max(bytes, get<int64_t>(CUDSS_DATA_HYBRID_DEVICE_MEMORY_MIN, "analysis"));
    description_.set(CUDSS_CONFIG_HYBRID_DEVICE_MEMORY_LIMIT, bytes);
    return bytes;
  }

  // A pivot below `least_pivot` is replaced by it.
  void factorize(double least_pivot) {
    const int zero = 0;  // cuDSS would keep an old failure
    check(cudss_.DataSet(handle_.get(), data_.get(), CUDSS_DATA_INFO, &zero, sizeof zero),
          "factorization");
    description_.set(CUDSS_CONFIG_PIVOT_EPSILON, least_pivot);
    execute(CUDSS_PHASE_FACTORIZATION, "factorization", x_, b_);
  }

  // With global pivots, the factors must fit in this many entries. It counts from the next
  // analysis.
  void reserve_entries(int64_t entries) { description_.set(CUDSS_CONFIG_MAX_LU_NNZ, entries); }

  // These two wait for the factorization.
  int failure() const { return get<int>(CUDSS_DATA_INFO, "factorization"); }
  int replaced_pivots() const { return get<int>(CUDSS_DATA_NPIVOTS, "factorization"); }

  void solve(Address x, Address b, int64_t columns) {
    execute(CUDSS_PHASE_SOLVE, "solve", description_.dense(x, columns),
            description_.dense(b, columns));
  }

 private:
  void execute(int phase, const char* name, const Owned<cudssMatrix*>& x,
               const Owned<cudssMatrix*>& b) {
    allocator_failure_.clear();
    const int status = cudss_.Execute(handle_.get(), phase, description_.config.get(), data_.get(),
                                      description_.sparse.get(), x.get(), b.get());
    check(status, name, allocator_failure_);
  }

  template <class T>
  T get(int parameter, const char* phase) const {
    T value = 0;
    size_t written;
    check(cudss_.DataGet(handle_.get(), data_.get(), parameter, &value, sizeof value, &written),
          phase);
    return value;
  }

  static int allocate(void* system, void** memory, size_t bytes, cudaStream_t stream) {
    return static_cast<System*>(system)->with_allocator([=](const Allocator& allocator) {
      *memory = reinterpret_cast<void*>(allocator.allocate(bytes, Address(stream)));
    });
  }
  static int free(void* system, void* memory, size_t, cudaStream_t stream) {
    return static_cast<System*>(system)->with_allocator(
        [=](const Allocator& allocator) { allocator.free(Address(memory), Address(stream)); });
  }

  // No exception may pass through cuDSS.
  template <class Use>
  cudaError_t with_allocator(Use use) {
    try {
      use(allocator_);
      return cudaSuccess;
    } catch (const std::exception& error) {
      allocator_failure_ = error.what();
      return cudaErrorMemoryAllocation;
    }
  }

  const Library& cudss_;
  const Description& description_;
  const Allocator allocator_;
  std::string allocator_failure_;
  const Owned<cudssMatrix*> x_, b_;
  const Owned<cudssContext*> handle_;
  Owned<cudssData*> data_;
};

}  // namespace lplb::sparse
