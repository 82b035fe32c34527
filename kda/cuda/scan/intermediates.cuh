#pragma once

#include "cuda/ptx/warp.cuh"
#include "cuda/segment.cuh"

// Where each sequence's intermediate states go. Unlike checkpoints they have no gaps, which takes a prefix sum.

namespace tercet::kda::cuda {

__device__ __forceinline__ int count_intermediates(const ScanParams& params, const Segment& segment) {
  return (segment.chunks() + params.chunks_per_intermediate - 1) / params.chunks_per_intermediate;
}

/// One warp.
static __global__ void number_intermediates_kernel(const __grid_constant__ ScanParams params) {
  const int lane = lane_index();
  int64_t earlier = 0;
  for (int first = 0; first < params.operands.sequences; first += kWarpSize) {
    const int sequence = first + lane;
    const bool exists = sequence < params.operands.sequences;
    const int own = exists ? count_intermediates(params, segment_of_sequence(params.operands, sequence)) : 0;
    int64_t through = own;
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int64_t before = __shfl_up_sync(kAllLanes, through, distance);
      if (lane >= distance) through += before;
    }
    if (exists) params.first_intermediates[sequence] = earlier + through - own;
    earlier += __shfl_sync(kAllLanes, through, kWarpSize - 1);
  }
}

}  // namespace tercet::kda::cuda
