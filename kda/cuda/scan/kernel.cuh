#pragma once

#include "cuda/scan/chunk_prepare.cuh"
#include "cuda/scan/ring.cuh"
#include "cuda/scan/state_scan.cuh"
#include "cuda/variant.cuh"

// One block walks one head of one segment. One warp loads chunks, several prepare them side by side, and the rest pass
// the state through them in order. Nothing intermediate leaves the multiprocessor.

namespace tercet::kda::cuda {

template <class Variant, Pass kPass>
class Pipeline {
  using Chip = typename Variant::Chip;
  using Ring = RingCursor<Variant>;
  static constexpr int kKeySize = Variant::kKeySize;

 public:
  __device__ Pipeline(const ScanParams& params, const RingShape& shape, const Walk& walk)
      : params_(params), operands_(params.operands), shape_(shape), walk_(walk), segment_(walk.segment) {}

  __device__ __forceinline__ void run() {
    const int warp = warp_index(), state_warps = walk_.values / 16;
    if (threadIdx.x < kMaxSlots) {
      storage().loaded[threadIdx.x].init(Chip::kLoadingLanes);
      storage().prepared[threadIdx.x].init(kWarpSize);
      storage().released[threadIdx.x].init(state_warps * kWarpSize);
      Chip::publish_writes();
    }
    if (!has_values()) clear_values();
    __syncthreads();

    if (warp < Variant::kStateWarps) {
      Chip::take_registers_for_state();
      if (warp < state_warps) StateScan<Variant, kPass>(params_, storage(), walk_, warp).run(ring_from(0));
    } else {
      Chip::give_registers_to_state();
      if (warp < Variant::kStateWarps + Chip::kPrepareWarps) {
        prepare_chunks(warp - Variant::kStateWarps);
      } else if (Chip::is_loading_lane()) {
        load_chunks();
      }
    }
  }

 private:
  static __device__ __forceinline__ ScanStorage<Variant>& storage() {
    extern __shared__ Block scan_memory[];
    return *reinterpret_cast<ScanStorage<Variant>*>(scan_memory);
  }

  __device__ __forceinline__ Ring ring_from(int step) const { return Ring(storage(), shape_, step); }

  __device__ __forceinline__ bool has_values() const { return kPass != Pass::checkpoint || walk_.has_values(); }

  __device__ __forceinline__ void clear_values() const {
    constexpr int kPieces = sizeof(Slot<Variant>::values) / sizeof(uint4);
    static_assert(kPieces <= Variant::kScanThreads, "a thread clears one piece of each slot");
    if (threadIdx.x >= kPieces) return;
#pragma unroll 1
    for (int i = 0; i < shape_.slots; ++i) reinterpret_cast<uint4*>(ring_from(i).slot().values)[threadIdx.x] = uint4{};
  }

  __device__ __forceinline__ void load_chunks() const {
    constexpr int kKeyBlocks = Slot<Variant>::kKeyBlocks;
    constexpr bool kHasQueries = kPass != Pass::checkpoint;
    const int key_head = walk_.head / operands_.values_per_key_head;
    const int gate_channels = kBlockRowBytes / size_of(operands_.g.dtype);
    const int gate_blocks = kKeySize / gate_channels;
    const int value_blocks = has_values() ? walk_.values / 64 : 0;
    const int blocks = (kHasQueries ? 2 : 1) * kKeyBlocks + gate_blocks + value_blocks;

    Ring ring = ring_from(0);
    for (int step = 0; step < segment_.chunks(); ++step, ring.advance(1)) {
      const int chunk = walk_.chunk_at<kPass>(step);
      const auto load = [&](const CUtensorMap& map, const TokenTensor& tensor, Block& block, int head, int channel) {
        Chip::load({map, tensor, segment_.batch, segment_.first_token(chunk), segment_.tokens_in(chunk), head, channel},
                   block, ring.load_barrier());
      };
      Slot<Variant>& slot = ring.slot();
      ring.wait_until_free();
      Chip::before_loads(ring.load_barrier(), blocks * sizeof(Block));
#pragma unroll
      for (int i = 0; i < kKeyBlocks; ++i) {
        load(params_.k_map, operands_.k, slot.reads[i].k, key_head, 64 * i);
        if constexpr (kHasQueries) load(params_.q_map, operands_.q, slot.reads[i].q, key_head, 64 * i);
      }
#pragma unroll 1
      for (int i = 0; i < gate_blocks; ++i) {
        load(params_.g_map, operands_.g, slot.gate_blocks()[i], walk_.head, gate_channels * i);
      }
#pragma unroll 1
      for (int i = 0; i < value_blocks; ++i) {
        load(params_.value_map, params_.values, slot.values[i], walk_.head, walk_.first_value + 64 * i);
      }
      Chip::after_loads(ring.load_barrier());
    }
    if constexpr (Chip::kLoadingLanes > 1) finish_copies();  // a thread must outlive its copies
  }

  __device__ __forceinline__ void prepare_chunks(int warp) const {
    constexpr int kThreads = Chip::kPrepareWarps * kWarpSize;
    const HeadGate gate(operands_, walk_.head);
    for (int channel = warp * kWarpSize + lane_index(); channel < kKeySize; channel += kThreads) {
      storage().gate_offset[fragment_order(channel)] = gate.offset(operands_, int64_t{walk_.head} * kKeySize + channel);
    }
    asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
    if (warp >= shape_.prepare_warps) return;

    Ring ring = ring_from(warp);
    for (int step = warp; step < segment_.chunks(); step += shape_.prepare_warps, ring.advance(shape_.prepare_warps)) {
      const int chunk = walk_.chunk_at<kPass>(step);
      const int tokens = segment_.tokens_in(chunk);
      const int token = segment_.first_token(chunk) + min(lane_index() % kChunk, tokens - 1);
      const TokenTensor& beta = operands_.beta;
      const uint32_t beta_bits = load_bits(beta.data, beta.dtype, offset_of(beta, segment_.batch, token, walk_.head));
      ring.wait_until_loaded();
      const LoadedChunk<Variant> loaded{ring.slot(), tokens, gate, storage().gate_offset};
      ChunkPreparer<Variant, kPass>(operands_, loaded, storage().key_products[warp]).run(beta_bits);
      ring.mark_prepared();
    }
  }

  const ScanParams& params_;
  const Operands& operands_;
  const RingShape& shape_;
  const Walk& walk_;
  const Segment& segment_;
};

template <class Variant>
__global__ void __launch_bounds__(Variant::kScanThreads, 1)
    output_scan_kernel(const __grid_constant__ ScanGrid grid, const __grid_constant__ RingShape shape,
                       const __grid_constant__ ScanParams params) {
  const Operands& operands = params.operands;
  Walk walk = Walk::of_block(operands, grid);
  walk.task = Task::outputs;
  const Segment& segment = walk.segment;
  if (segment.pieces == 0) return;
  const bool is_padding = operands.slots.is_padding(segment.sequence);
  if (walk.first_value == 0) {
    const Eraser eraser{params.result, walk.head, operands.value_size, static_cast<int>(threadIdx.x),
                        Variant::kScanThreads};
    if (segment.is_first()) eraser.clear_margins(operands, segment.sequence);
    if (is_padding) eraser.clear(segment.batch, segment.start, segment.length);
  }
  if (!is_padding) Pipeline<Variant, Pass::forward>(params, shape, walk).run();
}

/// Every task but the outputs. Both directions share a launch, since neither waits for the other.
template <class Variant>
__global__ void __launch_bounds__(Variant::kScanThreads, 1)
    state_scans_kernel(const __grid_constant__ ScanGrid grid, const __grid_constant__ RingShape shape,
                       const __grid_constant__ ScanParams forward, const __grid_constant__ ScanParams reverse) {
  const Walk walk = Walk::of_block(forward.operands, grid);
  if (!walk.is_needed(grid.goal)) return;
  if (walk.is_reverse()) {
    Pipeline<Variant, Pass::reverse>(reverse, shape, walk).run();
  } else {
    Pipeline<Variant, Pass::checkpoint>(forward, shape, walk).run();
  }
}

template <class Variant>
cudaError_t launch_scans(const ScanGrid& grid, const ScanParams& forward, const ScanParams& reverse,
                         cudaStream_t stream) {
  const Operands& operands = forward.operands;
  const auto shape = RingShape::fitting<Variant>(grid.shared_bytes, operands.g.dtype);
  const int64_t blocks = int64_t{grid.segments.size} * grid.tasks * operands.value_heads * grid.parts;
  if (shape.prepare_warps < 1 || blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  const auto launch = [&](auto kernel, const auto&... directions) {
    const auto status = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.shared_bytes);
    if (status != cudaSuccess) return status;
    kernel<<<blocks, Variant::kScanThreads, shape.total_bytes, stream>>>(grid, shape, directions...);
    return cudaGetLastError();
  };
  return grid.first_task == Task::outputs ? launch(output_scan_kernel<Variant>, forward)
                                          : launch(state_scans_kernel<Variant>, forward, reverse);
}

}  // namespace tercet::kda::cuda
