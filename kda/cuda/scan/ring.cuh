#pragma once

#include <cutlass/arch/barrier.h>
#include <cstddef>
#include <cstdint>

#include "cuda/params.h"
#include "cuda/ptx/warp.cuh"

// The scan's shared memory: a ring of slots, each of which carries one chunk from the loader, through the warp that
// prepares it in place, to the warps that hold the state.

namespace tercet::kda::cuda {

constexpr int kStateWarps = kMaxValueSize / 16;
constexpr int kPrepareWarps = 7;
constexpr int kScanThreads = (kStateWarps + kPrepareWarps + 1) * kWarpSize;

/// In reverse, every term of a step passes through the decay of the chunk's first token. A strong one would take them
/// all below float16's range, so it is left out of the operands and applied to the float32 result.
template <class T, Pass kPass>
constexpr bool kDefersFirstDecay = kIsHalf<T> && kPass == Pass::reverse;

/// 16 tokens by 128 bytes, with TMA's 128-byte swizzle.
struct alignas(1024) Block {
  uint4 pieces[kChunk][kBlockRowBytes / 16];

  __device__ __forceinline__ uint4* piece(int token, int index) { return &pieces[token][index ^ (token % 8)]; }
};

/// A triangular 16 x 16 matrix as three 8 x 8 blocks: the first on the diagonal, the one off it, the second on it.
struct Triangle {
  uint4 rows[24];
};

/// For 16-bit elements. A comment names what a member holds after preparation; see docs/kda-kernels.md.
template <int kKeySize>
struct Slot {
  static constexpr int kKeyBlocks = kKeySize / 64;

  struct {
    Block k;  ///< k, decayed from the chunk's start
    Block q;  ///< q, decayed from the chunk's start
  } reads[kKeyBlocks];
  Block values[kMaxValueSize / 64];

  float decay[kKeySize];  ///< over the whole chunk; this and the next three are in fragment order
  float query_factor[kChunk];
  float key_factor[kChunk];
  float write_factor[kChunk];  ///< key_factor * beta
  Triangle scores;             ///< P, by rows
  Triangle inverse[2];         ///< the triangular inverse less the identity, by columns; and its rounding error

  /// g on arrival, then k decayed to the chunk's end. A float32 g runs on for as many blocks again.
  Block writes[kKeyBlocks];

  __device__ __forceinline__ Block* gate_blocks() { return reinterpret_cast<Block*>(this + 1) - kKeyBlocks; }
};

template <int kKeySize>
struct ScanStorage {
  static constexpr int kMaxSlots = 11;

  Slot<kKeySize> slots[kMaxSlots];
  float key_products[kPrepareWarps][24][8];  ///< each preparing warp's matrix to invert, laid out as a Triangle
  float first_decay[kMaxSlots][kKeySize];    ///< in fragment order; see kDefersFirstDecay
  uint4 result_rows[kStateWarps][kWarpSize];
  float gate_offset[kKeySize];  ///< in fragment order
  cutlass::arch::ClusterTransactionBarrier loaded[kMaxSlots];
  cutlass::arch::ClusterBarrier prepared[kMaxSlots];
  cutlass::arch::ClusterBarrier released[kMaxSlots];
};

static_assert(sizeof(ScanStorage<128>) <= 227 * 1024, "the ring must fit in a Hopper multiprocessor");
static_assert(offsetof(Slot<128>, writes) + sizeof(Slot<128>::writes) == sizeof(Slot<128>),
              "a float32 g extends its slot, so it must come last");

/// A role's place in the ring.
template <int kKeySize>
class RingCursor {
 public:
  __device__ RingCursor(ScanStorage<kKeySize>& storage, DType gate_type, int first_step)
      : storage_(storage), wide_(gate_type == DType::float32), index_(first_step) {}

  __device__ __forceinline__ Slot<kKeySize>& slot() const {
    const int bytes = wide_ ? kWideSlotBytes : static_cast<int>(sizeof(Slot<kKeySize>));
    return *reinterpret_cast<Slot<kKeySize>*>(reinterpret_cast<char*>(storage_.slots) + index_ * bytes);
  }

  __device__ __forceinline__ float* first_decay() const { return storage_.first_decay[index_]; }

  __device__ __forceinline__ void advance(int steps) {
    const int slots = wide_ ? kWideSlots : ScanStorage<kKeySize>::kMaxSlots;
    index_ += steps;
    if (index_ >= slots) index_ -= slots, phase_ ^= 1;
  }

  __device__ __forceinline__ void wait_until_free() const { storage_.released[index_].wait(phase_ ^ 1); }
  __device__ __forceinline__ auto& load_barrier() const { return storage_.loaded[index_]; }

  /// A preparing warp skips slots, and a barrier's parity cannot tell this lap from the one before last. The first wait
  /// rules that out.
  __device__ __forceinline__ void wait_until_loaded() const {
    wait_until_free();
    storage_.loaded[index_].wait(phase_);
  }

  __device__ __forceinline__ void mark_prepared() const {
    cutlass::arch::fence_view_async_shared();
    storage_.prepared[index_].arrive();
  }

  __device__ __forceinline__ void wait_until_prepared() const { storage_.prepared[index_].wait(phase_); }

  __device__ __forceinline__ void release() const {
    __syncwarp();
    if (lane_index() == 0) storage_.released[index_].arrive();
  }

 private:
  static constexpr int kWideSlotBytes = sizeof(Slot<kKeySize>) + sizeof(Slot<kKeySize>::writes);
  static constexpr int kWideSlots = sizeof(ScanStorage<kKeySize>::slots) / kWideSlotBytes;
  static_assert(kWideSlots > kPrepareWarps, "every preparing warp needs a slot, and the state warps one more");

  ScanStorage<kKeySize>& storage_;
  bool wide_;
  int index_;
  uint32_t phase_ = 0;
};

}  // namespace tercet::kda::cuda
