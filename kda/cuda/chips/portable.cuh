#pragma once

#include "cuda/ptx/shared.cuh"
#include "cuda/ptx/warp.cuh"
#include "cuda/segment.cuh"
#include "cuda/variant.cuh"

namespace tercet::kda::cuda {

/// WarpgroupOperand's two products, by each warp for its own 16 rows.
template <class T, int kRows, int kChannels>
class WarpOperand {
 public:
  __device__ explicit WarpOperand(void* tile) : blocks_(static_cast<Block*>(tile)) {}

  template <int kTokens>
  __device__ __forceinline__ void contract_channels(const uint32_t (&a)[kChannels / 4], float (&sums)[kTokens / 2],
                                                    bool accumulate) const {
#pragma unroll
    for (float& sum : sums) sum = accumulate ? sum : 0;
#pragma unroll
    for (int step = 0; step < kChannels / 16; ++step) {
#pragma unroll
      for (int row = 0; row < kTokens; row += kChunk) {
        PackedTile b;
        load_blocks(block(row, step).piece(lane_ % 8 + lane_ / 16 * 8, step % 4 * 2 + lane_ / 8 % 2), b);
        multiply(sums + row / 2, {a[4 * step], a[4 * step + 1], a[4 * step + 2], a[4 * step + 3]}, b);
      }
    }
  }

  __device__ __forceinline__ void contract_tokens(const uint32_t (&a)[4], float (&sums)[kChannels / 2],
                                                  int first_row = 0) const {
#pragma unroll
    for (int step = 0; step < kChannels / 16; ++step) {
      PackedTile b;
      load_blocks<true>(block(first_row, step).piece(lane_ % 16, step % 4 * 2 + lane_ / 16), b);
      multiply(sums + 8 * step, a, b);
    }
  }

 private:
  __device__ __forceinline__ Block& block(int row, int step) const {
    return blocks_[(step / 4 * kRows + row) / kChunk];
  }

  static __device__ __forceinline__ void multiply(float* sums, const PackedTile& a, const PackedTile& b) {
    mma<T>(sums, a, b[0], b[1]);
    mma<T>(sums + 4, a, b[2], b[3]);
  }

  Block* blocks_;
  const int lane_ = lane_index();
};

/// Compute capability 8.0 and later: cp.async loads, and warp products. Fewer warps leave each more registers, and
/// need fewer slots of shared memory.
struct Portable {
  static constexpr int kPrepareWarps = 3;
  static constexpr int kMaxValueSize = 256;
  static constexpr int kLoadingLanes = kWarpSize;

  template <class T, int kRows, int kChannels>
  using Operand = WarpOperand<T, kRows, kChannels>;

  template <class Issue, class... Registers>
  static __device__ __forceinline__ void start_products(Issue issue, Registers&...) {
    issue();
  }

  template <int kCount>
  static __device__ __forceinline__ void finish_products(float (&)[kCount]) {}

  static __device__ __forceinline__ void take_registers_for_state() {}
  static __device__ __forceinline__ void give_registers_to_state() {}
  static __device__ __forceinline__ void publish_writes() {}
  static __device__ __forceinline__ bool is_loading_lane() { return true; }
  static __device__ __forceinline__ void before_loads(Barrier&, int) {}

  static __device__ __forceinline__ void load(const BlockSource& from, Block& to, Barrier&) {
    const int element_bytes = size_of(from.tensor.dtype), piece = lane_index() % 8;
    const char* const first =
        static_cast<const char*>(from.tensor.data) + 16 * piece +
        (offset_of(from.tensor, from.batch, from.token, from.head) + from.channel) * element_bytes;
#pragma unroll
    for (int i = 0; i < kChunk; i += 4) {
      const int token = i + lane_index() / 8;
      start_copy_or_zero(first + min(token, from.tokens - 1) * from.tensor.token_stride * element_bytes,
                         to.piece(token, piece), true);
    }
  }

  static __device__ __forceinline__ void after_loads(Barrier& barrier) { barrier.arrive_after_copies(); }
  static __device__ __forceinline__ void prefetch(const void*, int) {}
};

}  // namespace tercet::kda::cuda
