#pragma once

#include <cstdint>

#include "cuda/params.h"

// Shared memory: its swizzled blocks, asynchronous copies into it, and barriers in it.

namespace tercet::kda::cuda {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// 16 tokens by 128 bytes, with TMA's 128-byte swizzle.
struct alignas(1024) Block {
  uint4 pieces[kChunk][kBlockRowBytes / 16];

  __device__ __forceinline__ uint4* piece(int token, int index) { return &pieces[token][index ^ (token % 8)]; }
};

/// Of 16 bytes. `source` must be readable either way.
__device__ __forceinline__ void start_copy_or_zero(const void* source, void* target, bool copies) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(target)), "l"(source),
               "r"(copies ? 16 : 0));
}

__device__ __forceinline__ void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// An mbarrier. Its phases alternate in parity, from 0.
class Barrier {
 public:
  __device__ __forceinline__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  __device__ __forceinline__ void arrive() {
    asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(shared_address(this)) : "memory");
  }

  /// Arrives once this thread's copies so far have landed.
  __device__ __forceinline__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  /// Returns once the phase of this parity is over.
  __device__ __forceinline__ void wait(uint32_t parity) const {
    asm volatile(
        "{.reg .pred over; WAIT:"
#if __CUDA_ARCH__ >= 900
        "mbarrier.try_wait.parity.shared.b64 over, [%0], %1; @over bra DONE;"
#else
        "mbarrier.test_wait.parity.shared.b64 over, [%0], %1; @over bra DONE; nanosleep.u32 32;"
#endif
        "bra WAIT; DONE:}" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }

 private:
  uint64_t state_;
};

}  // namespace tercet::kda::cuda
