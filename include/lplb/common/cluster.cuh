// The blocks of a cluster share a barrier, and can reach each other's shared memory. Before sm_90
// there are none, and each block is a cluster of its own.
#pragma once

#include <cooperative_groups.h>

namespace lplb {

struct Cluster {
#if __CUDA_ARCH__ >= 900
  __device__ __forceinline__ static int blocks() { return __clusterSizeInBlocks(); }
  __device__ __forceinline__ static int own_block() { return __clusterRelativeBlockRank(); }

  template <class T>
  __device__ __forceinline__ static T* in_block(int block, T* shared) {
    return cooperative_groups::this_cluster().map_shared_rank(shared, block);
  }

  __device__ __forceinline__ static void sync() { cooperative_groups::this_cluster().sync(); }

  // sync() in two halves, for a grid that is one cluster. With one block they do nothing.
  __device__ __forceinline__ static void arrive() {
    if (gridDim.x > 1) __cluster_barrier_arrive();
  }
  __device__ __forceinline__ static void arrive_with_no_news() {
    if (gridDim.x > 1) __cluster_barrier_arrive_relaxed();
  }
  __device__ __forceinline__ static void wait() {
    if (gridDim.x > 1) __cluster_barrier_wait();
  }
#else
  __device__ __forceinline__ static int blocks() { return 1; }
  __device__ __forceinline__ static int own_block() { return 0; }

  template <class T>
  __device__ __forceinline__ static T* in_block(int, T* shared) {
    return shared;
  }

  __device__ __forceinline__ static void sync() { __syncthreads(); }
  __device__ __forceinline__ static void arrive() {}
  __device__ __forceinline__ static void arrive_with_no_news() {}
  __device__ __forceinline__ static void wait() {}
#endif
};

}  // namespace lplb
