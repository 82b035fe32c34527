#pragma once

#include <cstdint>

#include "cuda/params.h"
#include "cuda/ptx/warp.cuh"

// A checkpoint is a 16-bit state as the scan's registers hold it: tiles of 16 values by 16 keys, each a uint4 a lane.
// So it is written and read with whole-line accesses and no shared memory.

namespace tercet::kda::cuda {

/// `Piece` is uint4, const or not.
template <int kKeySize, class Piece>
__device__ __forceinline__ Piece* checkpoint_of(Piece* checkpoints, const Operands& operands, int span_slot, int head) {
  return checkpoints + (int64_t{span_slot} * operands.value_heads + head) * (kKeySize * operands.value_size / 8);
}

template <int kKeySize>
__device__ constexpr int checkpoint_tile(int value_step, int key_step) {
  return (value_step * (kKeySize / 16) + key_step) * kWarpSize;
}

}  // namespace tercet::kda::cuda
