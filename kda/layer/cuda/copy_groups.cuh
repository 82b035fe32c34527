#pragma once

#include <cstdint>

// Asynchronous copies into shared memory, in groups.

namespace tercet::kda::layer::cuda {

__device__ __forceinline__ void start_copy(uint4* shared, const void* global) {
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" : : "r"(address), "l"(global) : "memory");
}

__device__ __forceinline__ void close_copy_group() { asm volatile("cp.async.commit_group;" : : : "memory"); }

/// Waits for all but the last kPending groups of this thread's copies.
template <int kPending>
__device__ __forceinline__ void await_copy_groups() {
  asm volatile("cp.async.wait_group %0;" : : "n"(kPending) : "memory");
}

}  // namespace tercet::kda::layer::cuda
