// cuDSS, loaded at run time, so that the rest of the package does without it.
#pragma once

#include <dlfcn.h>

#include <iterator>
#include <stdexcept>
#include <string>

#include "sparse/abi.h"

namespace lplb::sparse {

inline void check(int status, const char* phase, const std::string& cause = "") {
  if (status == CUDSS_STATUS_SUCCESS) return;
  static const char* const kNames[] = {"SUCCESS",        "NOT_INITIALIZED", "ALLOC_FAILED",
                                       "INVALID_VALUE",  "NOT_SUPPORTED",   "EXECUTION_FAILED",
                                       "INTERNAL_ERROR", "IR_FAILED"};
  static_assert(CUDSS_STATUS_IR_FAILED + 1 == std::size(kNames));
  const std::string name =
      size_t(status) < std::size(kNames) ? kNames[status] : std::to_string(status);
  throw std::runtime_error(std::string("cuDSS failed in its ") + phase + " with CUDSS_STATUS_" +
                           name + (cause.empty() ? "" : ": " + cause));
}

// Never unloaded.
class Library {
  void* const handle_;

  static void* open(const std::string& path) {
    void* const handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (!handle) throw std::runtime_error(dlerror());
    return handle;
  }

  void* find(const std::string& name) const {
    void* const function = dlsym(handle_, ("cudss" + name).c_str());
    if (!function) throw std::runtime_error(dlerror());
    return function;
  }

 public:
  explicit Library(const std::string& path) : handle_(open(path)) {}

  std::pair<int, int> version() const {
    std::pair<int, int> version;
    check(GetProperty(MAJOR_VERSION, &version.first), "set-up");
    check(GetProperty(MINOR_VERSION, &version.second), "set-up");
    return version;
  }

  // Where the loader found it.
  std::string path() const {
    Dl_info info;
    return dladdr(reinterpret_cast<void*>(GetProperty), &info) ? info.dli_fname : "";
  }

#define LPLB_FUNCTION(name, ...) int (*const name)(__VA_ARGS__) = decltype(name)(find(#name));
  LPLB_CUDSS_FUNCTIONS(LPLB_FUNCTION)
#undef LPLB_FUNCTION
};

}  // namespace lplb::sparse
