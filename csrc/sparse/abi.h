// The numbers and signatures by which we call cuDSS 0.8 and 1.0. Its enums are ints here.
//
// The build cannot ask for cuDSS's package, since that pins another cuBLAS than torch 2.16 does.
// tests/sparse/check_abi.cpp compares all of this with NVIDIA's header.
#pragma once

#include <cuda_runtime_api.h>
#include <library_types.h>

#include <cstddef>
#include <cstdint>

struct cudssContext;
struct cudssConfig;
struct cudssData;
struct cudssMatrix;

#define LPLB_CUDSS_CONSTANTS(X)                  \
  X(CUDSS_STATUS_SUCCESS, 0)                     \
  X(CUDSS_STATUS_IR_FAILED, 7)                   \
  X(CUDSS_CONFIG_REORDERING_ALG, 0)              \
  X(CUDSS_CONFIG_MATCHING_ALG, 3)                \
  X(CUDSS_CONFIG_PIVOT_EPSILON, 9)               \
  X(CUDSS_CONFIG_MAX_LU_NNZ, 10)                 \
  X(CUDSS_CONFIG_HYBRID_MEMORY_MODE, 11)         \
  X(CUDSS_CONFIG_HYBRID_DEVICE_MEMORY_LIMIT, 12) \
  X(CUDSS_CONFIG_HYBRID_EXECUTE_MODE, 15)        \
  X(CUDSS_MATCHING_ALG_NONE, 0)                  \
  X(CUDSS_REORDERING_ALG_COLAMD, 2)              \
  X(CUDSS_DATA_INFO, 0)                          \
  X(CUDSS_DATA_NPIVOTS, 2)                       \
  X(CUDSS_DATA_HYBRID_DEVICE_MEMORY_MIN, 10)     \
  X(CUDSS_PHASE_ANALYSIS, 0x3)                   \
  X(CUDSS_PHASE_FACTORIZATION, 0x4)              \
  X(CUDSS_PHASE_SOLVE, 0x3f0)                    \
  X(CUDSS_MTYPE_GENERAL, 0)                      \
  X(CUDSS_MTYPE_SYMMETRIC, 1)                    \
  X(CUDSS_MTYPE_SPD, 3)                          \
  X(CUDSS_MTYPE_HPD, 4)                          \
  X(CUDSS_MVIEW_FULL, 0)                         \
  X(CUDSS_BASE_ZERO, 0)                          \
  X(CUDSS_LAYOUT_COL_MAJOR, 0)

// Each returns a status.
#define LPLB_CUDSS_FUNCTIONS(X)                                                          \
  X(GetProperty, int, int*)                                                              \
  X(Create, cudssContext**)                                                              \
  X(Destroy, cudssContext*)                                                              \
  X(SetStream, cudssContext*, cudaStream_t)                                              \
  X(SetThreadingLayer, cudssContext*, const char*)                                       \
  X(SetDeviceMemHandler, cudssContext*, const MemoryHandler*)                            \
  X(ConfigCreate, cudssConfig**)                                                         \
  X(ConfigDestroy, cudssConfig*)                                                         \
  X(ConfigSet, cudssConfig*, int, const void*, size_t)                                   \
  X(DataCreate, cudssContext*, cudssData**)                                              \
  X(DataDestroy, cudssContext*, cudssData*)                                              \
  X(DataGet, cudssContext*, cudssData*, int, void*, size_t, size_t*)                     \
  X(DataSet, cudssContext*, cudssData*, int, const void*, size_t)                        \
  X(MatrixCreateCsr, cudssMatrix**, int64_t, int64_t, int64_t, const void*, const void*, \
    const void*, const void*, int, int, int, int, int, int)                              \
  X(MatrixCreateDn, cudssMatrix**, int64_t, int64_t, int64_t, const void*, int, int)     \
  X(MatrixDestroy, cudssMatrix*)                                                         \
  X(Execute, cudssContext*, int, cudssConfig*, cudssData*, cudssMatrix*, cudssMatrix*, cudssMatrix*)

namespace lplb::sparse {

#define LPLB_CONSTANT(name, value) constexpr int name = value;
LPLB_CUDSS_CONSTANTS(LPLB_CONSTANT)
#undef LPLB_CONSTANT

struct MemoryHandler {
  void* owner;
  int (*allocate)(void* owner, void** memory, size_t bytes, cudaStream_t stream);
  int (*free)(void* owner, void* memory, size_t bytes, cudaStream_t stream);
  char name[64];
};

}  // namespace lplb::sparse
