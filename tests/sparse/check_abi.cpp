// Compiles only if csrc/sparse/abi.h agrees with cuDSS's own header.
#include <cudss.h>

#include <type_traits>

#include "sparse/abi.h"

using MemoryHandler = cudssDeviceMemHandler_t;
using Ours = lplb::sparse::MemoryHandler;

template <class T>
using AsInt = std::conditional_t<std::is_enum_v<T> && sizeof(T) == sizeof(int), int, T>;

template <class Result, class... Parameters>
auto with_ints(Result (*)(Parameters...)) -> AsInt<Result> (*)(AsInt<Parameters>...);

#define CHECK_CONSTANT(name, value) static_assert(name == lplb::sparse::name);
LPLB_CUDSS_CONSTANTS(CHECK_CONSTANT)

#define CHECK_FUNCTION(name, ...) \
  static_assert(std::is_same_v<decltype(with_ints(cudss##name)), int (*)(__VA_ARGS__)>);
LPLB_CUDSS_FUNCTIONS(CHECK_FUNCTION)

static_assert(sizeof(Ours) == sizeof(MemoryHandler));
static_assert(offsetof(Ours, owner) == offsetof(MemoryHandler, ctx));
static_assert(offsetof(Ours, allocate) == offsetof(MemoryHandler, device_alloc));
static_assert(offsetof(Ours, free) == offsetof(MemoryHandler, device_free));
static_assert(std::is_same_v<decltype(Ours::allocate), decltype(MemoryHandler::device_alloc)>);
static_assert(std::is_same_v<decltype(Ours::free), decltype(MemoryHandler::device_free)>);
