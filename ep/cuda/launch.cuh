#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "cuda/cuda.h"
#include "cuda/runtime.h"

namespace tercet::ep::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFFU;
/// The largest block of a kernel that is started by launch_warps.
inline constexpr int kWideBlock = 512;
/// The same for kernels with few registers, which then keep twice as many loads in flight on a multiprocessor.
inline constexpr int kWidestBlock = 1024;

struct Grid {
  dim3 blocks;
  dim3 threads;
  std::size_t shared_bytes = 0;
};

template <class... Arguments>
void launch_kernel(void (*kernel)(Arguments...), Grid grid, Launch launch, Arguments... arguments) {
  if (grid.blocks.x == 0) return;
  if (grid.shared_bytes > 48 << 10) {
    require(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, int(grid.shared_bytes)),
            "grant shared memory");
  }
  kernel<<<grid.blocks, grid.threads, grid.shared_bytes, launch.stream>>>(arguments...);
  require(cudaGetLastError(), "launch a kernel");
}

/// For kernels whose warps stride over at most `items`. With the whole GPU, many small blocks even out the work.
template <int kLimitedThreads = kWideBlock, class... Arguments>
void launch_warps(void (*kernel)(Arguments...), std::int64_t items, Launch launch, Arguments... arguments) {
  const bool is_limited = launch.multiprocessors > 0;
  const int threads = is_limited ? kLimitedThreads : 4 * kWarp;
  const std::int64_t most = is_limited ? launch.multiprocessors : 1 << 14;
  const auto blocks = unsigned(std::min(most, ceil_div<std::int64_t>(items, threads / kWarp)));
  launch_kernel(kernel, {blocks, unsigned(threads)}, launch, arguments...);
}

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarp; }
__device__ __forceinline__ unsigned earlier_lanes() { return (1U << lane_index()) - 1; }
__device__ __forceinline__ int warp_index() { return blockIdx.x * (blockDim.x / kWarp) + threadIdx.x / kWarp; }
__device__ __forceinline__ int warp_count() { return gridDim.x * (blockDim.x / kWarp); }

}  // namespace tercet::ep::cuda
