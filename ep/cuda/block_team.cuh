#pragma once

#include "cuda/launch.cuh"

namespace tercet::ep::cuda {

/// A block as the planner's team (plan/team.h), with a warp for each group.
struct BlockTeam {
  static constexpr int kLanes = kWarp;

  template <class Body>
  static __device__ void each(int count, Body body) {
    for (int i = threadIdx.x; i < count; i += blockDim.x) body(i);
    __syncthreads();
  }
  template <class Body>
  static __device__ void each_in_a_group(int count, Body body) {
    for (int i = threadIdx.x / kWarp; i < count; i += blockDim.x / kWarp) body(i);
    __syncthreads();
  }

  static __device__ int lane() { return lane_index(); }
  static __device__ int max(int value) { return __reduce_max_sync(kAllLanes, value); }
  static __device__ int min(int value) { return __reduce_min_sync(kAllLanes, value); }
  static __device__ int sum(int value) { return __reduce_add_sync(kAllLanes, value); }
  static __device__ void sync_lanes() { __syncwarp(); }
  static __device__ int lower(int& least, int value) { return atomicMin(&least, value); }
  static __device__ void add(int& sum, int term) { atomicAdd(&sum, term); }

  static __device__ int count_of_earlier_lanes(bool counts) {
    return __popc(__ballot_sync(kAllLanes, counts) & earlier_lanes());
  }
  static __device__ int sum_of_earlier_lanes(int value) {
    int sum = value;
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const int earlier = __shfl_up_sync(kAllLanes, sum, distance);
      if (lane() >= distance) sum += earlier;
    }
    return sum - value;
  }
};

/// All of a kernel's warps, for one round of tasks: only the kernel's end synchronises them.
struct GridTeam : BlockTeam {
  template <class Body>
  static __device__ void each_in_a_group(int count, Body body) {
    for (int i = warp_index(); i < count; i += warp_count()) body(i);
  }
};

}  // namespace tercet::ep::cuda
