#pragma once

#include <cutlass/arch/reg_reconfig.h>
#include <cute/arch/copy_sm90_tma.hpp>

#include "cuda/scan/chunk_prepare.cuh"
#include "cuda/scan/ring.cuh"
#include "cuda/scan/state_scan.cuh"

// One block walks one head of one segment. One warp loads chunks, seven prepare them side by side, and two warpgroups
// pass the state through them in order. Nothing intermediate leaves the multiprocessor.

namespace tercet::kda::cuda {

template <int kKeySize, Pass kPass>
__device__ __forceinline__ void load_chunks(const ScanParams& params, ScanStorage<kKeySize>& storage,
                                            const Segment& segment, int head) {
  constexpr int kKeyBlocks = Slot<kKeySize>::kKeyBlocks;
  constexpr bool kHasQueries = kPass != Pass::checkpoint;
  const Operands& operands = params.operands;
  const int key_head = head / operands.values_per_key_head;
  const int gate_channels = kBlockRowBytes / size_of(operands.g.dtype);
  const int gate_blocks = kKeySize / gate_channels;
  const int value_blocks = operands.value_size / 64;
  const int blocks = (kHasQueries ? 2 : 1) * kKeyBlocks + gate_blocks + value_blocks;

  RingCursor<kKeySize> ring(storage, operands.g.dtype, 0);
  for (int step = 0; step < segment.chunks(); ++step, ring.advance(1)) {
    const int token = segment.first_token(segment.chunk_at<kPass>(step));
    const auto load = [&](const CUtensorMap& map, Block& block, int channel, int of_head) {
      cute::SM90_TMA_LOAD_4D::copy(&map, reinterpret_cast<uint64_t*>(&ring.load_barrier()),
                                   static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL), &block, channel,
                                   token, of_head, segment.batch);
    };
    Slot<kKeySize>& slot = ring.slot();
    ring.wait_until_free();
    ring.load_barrier().arrive_and_expect_tx(blocks * sizeof(Block));
#pragma unroll
    for (int i = 0; i < kKeyBlocks; ++i) {
      load(params.k_map, slot.reads[i].k, 64 * i, key_head);
      if constexpr (kHasQueries) load(params.q_map, slot.reads[i].q, 64 * i, key_head);
    }
#pragma unroll 1
    for (int i = 0; i < gate_blocks; ++i) load(params.g_map, slot.gate_blocks()[i], gate_channels * i, head);
#pragma unroll 1
    for (int i = 0; i < value_blocks; ++i) load(params.value_map, slot.values[i], 64 * i, head);
  }
}

template <class T, int kKeySize, Pass kPass>
__device__ __forceinline__ void prepare_chunks(const Operands& operands, ScanStorage<kKeySize>& storage,
                                               const Segment& segment, int head, int warp) {
  const HeadGate gate(operands, head);
  const int thread = warp * kWarpSize + lane_index();
  if (thread < kKeySize) {
    storage.gate_offset[fragment_order(thread)] = gate.offset(operands, int64_t{head} * kKeySize + thread);
  }
  cutlass::arch::NamedBarrier::sync(kPrepareWarps * kWarpSize, 0);

  RingCursor<kKeySize> ring(storage, operands.g.dtype, warp);
  for (int step = warp; step < segment.chunks(); step += kPrepareWarps, ring.advance(kPrepareWarps)) {
    const int chunk = segment.chunk_at<kPass>(step);
    const int tokens = segment.tokens_in(chunk);
    const int token = segment.first_token(chunk) + min(lane_index() % kChunk, tokens - 1);
    const uint32_t beta_bits =
        load_bits(operands.beta.data, operands.beta.dtype, offset_of(operands.beta, segment.batch, token, head));
    ring.wait_until_loaded();
    ChunkPreparer<T, kKeySize, kPass>(operands, gate, storage, ring, warp, tokens).run(beta_bits);
    ring.mark_prepared();
  }
}

template <class T, int kKeySize, Pass kPass>
__global__ void __launch_bounds__(kScanThreads, 1) scan_kernel(const __grid_constant__ ScanParams params) {
  extern __shared__ Block scan_memory[];
  auto& storage = *reinterpret_cast<ScanStorage<kKeySize>*>(scan_memory);
  const Operands& operands = params.operands;
  const int head = blockIdx.x % operands.value_heads;
  const Segment segment = segment_of_sequence(operands, blockIdx.x / operands.value_heads);
  const int state_warps = operands.value_size / 16;
  const int warp = warp_index();

  if (threadIdx.x < storage.kMaxSlots) {
    storage.loaded[threadIdx.x].init(1);
    storage.prepared[threadIdx.x].init(kWarpSize);
    storage.released[threadIdx.x].init(state_warps);
    cutlass::arch::fence_view_async_shared();
  }
  __syncthreads();

  if (warp < kStateWarps) {
    cutlass::arch::warpgroup_reg_alloc<144>();
    if (warp < state_warps) StateScan<T, kKeySize, kPass>(params, storage, segment, head, warp).run();
  } else {
    cutlass::arch::warpgroup_reg_dealloc<112>();
    if (warp < kStateWarps + kPrepareWarps) {
      prepare_chunks<T, kKeySize, kPass>(operands, storage, segment, head, warp - kStateWarps);
    } else {
      if (cute::elect_one_sync()) load_chunks<kKeySize, kPass>(params, storage, segment, head);
      __syncwarp();
      if constexpr (kPass == Pass::forward) {
        clear_padding(operands, params.result, segment.sequence, head, operands.value_size, lane_index(), kWarpSize);
      }
    }
  }
}

template <class T, int kKeySize, Pass kPass>
cudaError_t launch_scan(const ScanParams& params, cudaStream_t stream) {
  const auto kernel = scan_kernel<T, kKeySize, kPass>;
  constexpr int kBytes = sizeof(ScanStorage<kKeySize>);
  const cudaError_t status = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes);
  if (status != cudaSuccess) return status;
  if (params.first_intermediates != nullptr) number_intermediates_kernel<<<1, kWarpSize, 0, stream>>>(params);
  kernel<<<params.operands.sequences * params.operands.value_heads, kScanThreads, kBytes, stream>>>(params);
  return cudaGetLastError();
}

}  // namespace tercet::kda::cuda
