#pragma once

#include <cutlass/arch/reg_reconfig.h>
#include <cute/arch/copy_sm90_tma.hpp>

#include "cuda/ptx/shared.cuh"
#include "cuda/ptx/warpgroup.cuh"
#include "cuda/variant.cuh"

namespace tercet::kda::cuda {

/// Compute capability 9.0: TMA loads, and warpgroup products that run beside other arithmetic.
struct Hopper {
  static constexpr int kPrepareWarps = 7;
  static constexpr int kMaxValueSize = 128;
  static constexpr int kLoadingLanes = 1;

  template <class T, int kRows, int kChannels>
  using Operand = WarpgroupOperand<T, kRows, kChannels>;

  template <class Issue, class... Registers>
  static __device__ __forceinline__ void start_products(Issue issue, Registers&... registers) {
    start_warpgroup_products(issue, registers...);
  }

  template <int kCount>
  static __device__ __forceinline__ void finish_products(float (&sums)[kCount]) {
    finish_warpgroup_products(sums);
  }

  static __device__ __forceinline__ void take_registers_for_state() { cutlass::arch::warpgroup_reg_alloc<144>(); }
  static __device__ __forceinline__ void give_registers_to_state() { cutlass::arch::warpgroup_reg_dealloc<112>(); }

  /// Shows this thread's writes to shared memory to TMA and to warpgroup products.
  static __device__ __forceinline__ void publish_writes() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  static __device__ __forceinline__ bool is_loading_lane() { return cute::elect_one_sync(); }

  static __device__ __forceinline__ void before_loads(Barrier& barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes)
                 : "memory");
  }

  static __device__ __forceinline__ void load(const BlockSource& from, Block& to, Barrier& barrier) {
    cute::SM90_TMA_LOAD_4D::copy(&from.map, reinterpret_cast<uint64_t*>(&barrier),
                                 static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL), &to, from.channel,
                                 from.token, from.head, from.batch);
  }

  static __device__ __forceinline__ void after_loads(Barrier&) {}

  static __device__ __forceinline__ void prefetch(const void* data, int bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(data), "r"(bytes));
  }
};

}  // namespace tercet::kda::cuda
