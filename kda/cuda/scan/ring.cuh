#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/activations.cuh"
#include "cuda/ptx/warp.cuh"
#include "cuda/scan/walk.cuh"

// The scan's shared memory: a ring of slots, each of which carries one chunk from the loader, through the warp that
// prepares it in place, to the warps that hold the state.

namespace tercet::kda::cuda {

constexpr int kMaxSlots = 12;

/// In reverse, every term of a step passes through the decay of the chunk's first token. A strong one would take them
/// all below float16's range, so it is left out of the operands and applied to the float32 result.
template <class T, Pass kPass>
constexpr bool kDefersFirstDecay = kIsHalf<T> && kPass == Pass::reverse;

/// A triangular 16 x 16 matrix as three 8 x 8 blocks: the first on the diagonal, the one off it, the second on it.
struct Triangle {
  uint4 rows[24];
};

/// For each block of a Triangle, a lane's two products of later keys, then of later queries, with earlier keys. Those
/// on and above the diagonal may be anything.
using TokenProducts = float[3][4];

/// For 16-bit elements. A comment names what a member holds after preparation; see docs/kda-kernels.md.
template <class Variant>
struct Slot {
  static constexpr int kKeySize = Variant::kKeySize;
  static constexpr int kKeyBlocks = kKeySize / 64;

  struct {
    Block k;  ///< k, decayed from the chunk's start
    Block q;  ///< q, decayed from the chunk's start
  } reads[kKeyBlocks];
  Block values[Variant::kStateWarps / 4];

  float decay[kKeySize];  ///< over the whole chunk; this and the next four are in fragment order
  float first_decay[kIsHalf<typename Variant::Element> ? kKeySize : 4];  ///< see kDefersFirstDecay
  float query_factor[kChunk];
  float key_factor[kChunk];
  float write_factor[kChunk];  ///< key_factor * beta
  Triangle scores;             ///< P, by rows
  Triangle inverse[2];         ///< the triangular inverse less the identity, by columns; and its rounding error

  /// g on arrival, then k decayed to the chunk's end. A float32 g runs on for as many blocks again, so this comes last.
  Block writes[kKeyBlocks];

  __device__ __forceinline__ Block* gate_blocks() { return reinterpret_cast<Block*>(this + 1) - kKeyBlocks; }
};

/// The slots follow it.
template <class Variant>
struct alignas(Block) ScanStorage {
  /// Each preparing warp's matrix to invert, laid out as a Triangle.
  float key_products[Variant::Chip::kPrepareWarps][24][8];
  uint4 result_rows[Variant::kStateWarps][kWarpSize];
  float gate_offset[Variant::kKeySize];  ///< in fragment order
  Barrier loaded[kMaxSlots];
  Barrier prepared[kMaxSlots];
  Barrier released[kMaxSlots];
};

/// As many slots as the GPU's shared memory holds.
struct RingShape {
  int slot_bytes;
  int slots;
  int prepare_warps;  ///< each needs a slot, and the state warps one more
  int total_bytes;

  template <class Variant>
  static RingShape fitting(int shared_bytes, DType gate_type) {
    constexpr int kFixedBytes = sizeof(ScanStorage<Variant>);
    const int slot_bytes = sizeof(Slot<Variant>) + (gate_type == DType::float32 ? sizeof(Slot<Variant>::writes) : 0);
    const int slots = std::min((shared_bytes - kFixedBytes) / slot_bytes, kMaxSlots);
    return {slot_bytes, slots, std::min(slots - 1, Variant::Chip::kPrepareWarps), kFixedBytes + slots * slot_bytes};
  }
};

/// A chunk that has arrived, for the warp that prepares it.
template <class Variant>
struct LoadedChunk {
  Slot<Variant>& slot;
  int tokens;
  const HeadGate& gate;
  const float* gate_offset;
};

/// A role's place in the ring.
template <class Variant>
class RingCursor {
 public:
  __device__ RingCursor(ScanStorage<Variant>& storage, const RingShape& shape, int first_step)
      : storage_(storage), shape_(shape), index_(first_step) {}

  __device__ __forceinline__ Slot<Variant>& slot() const {
    return *reinterpret_cast<Slot<Variant>*>(reinterpret_cast<char*>(&storage_ + 1) + index_ * shape_.slot_bytes);
  }

  __device__ __forceinline__ void advance(int steps) {
    index_ += steps;
    if (index_ >= shape_.slots) index_ -= shape_.slots, phase_ ^= 1;
  }

  __device__ __forceinline__ void wait_until_free() const { storage_.released[index_].wait(phase_ ^ 1); }
  __device__ __forceinline__ Barrier& load_barrier() const { return storage_.loaded[index_]; }

  /// A preparing warp skips slots, and a barrier's parity cannot tell this lap from the one before last. The first wait
  /// rules that out.
  __device__ __forceinline__ void wait_until_loaded() const {
    wait_until_free();
    storage_.loaded[index_].wait(phase_);
  }

  __device__ __forceinline__ void mark_prepared() const {
    Variant::Chip::publish_writes();
    storage_.prepared[index_].arrive();
  }

  __device__ __forceinline__ void wait_until_prepared() const { storage_.prepared[index_].wait(phase_); }

  __device__ __forceinline__ void release() const { storage_.released[index_].arrive(); }

 private:
  ScanStorage<Variant>& storage_;
  const RingShape& shape_;
  int index_;
  uint32_t phase_ = 0;
};

}  // namespace tercet::kda::cuda
