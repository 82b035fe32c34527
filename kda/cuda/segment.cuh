#pragma once

#include <cstdint>

#include "cuda/params.h"
#include "cuda/ptx/warp.cuh"

// Where a block's work lies. cu_seqlens is read only here, and clamped, so no value of it leads out of bounds.

namespace tercet::kda::cuda {

__device__ __forceinline__ int boundary(const Operands& operands, int index) {
  const VectorTensor& bounds = operands.cu_seqlens;
  const int64_t value = bounds.dtype == DType::int32 ? static_cast<const int32_t*>(bounds.data)[index * bounds.stride]
                                                     : static_cast<const int64_t*>(bounds.data)[index * bounds.stride];
  return static_cast<int>(min(max(value, int64_t{0}), int64_t{operands.tokens}));
}

/// A packed sequence's chunk slots start at start / kChunk + sequence. That wastes at most one slot a sequence, and
/// needs no prefix sum.
__device__ __forceinline__ Segment segment_of_sequence(const Operands& operands, int sequence) {
  Segment segment{.sequence = sequence, .pieces = 1};
  if (operands.cu_seqlens.data == nullptr) {
    segment.batch = sequence;
    segment.length = operands.tokens;
    segment.first_chunk_slot = sequence * segment.chunks();
  } else {
    segment.start = boundary(operands, sequence);
    segment.length = max(boundary(operands, sequence + 1) - segment.start, 0);
    segment.first_chunk_slot = segment.start / kChunk + sequence;
  }
  return segment;
}

/// The sequences from the longest to the shortest, if they are packed and few; else in their order. For a whole warp.
__device__ __forceinline__ Segment segment_of_rank(const Operands& operands, int rank) {
  if (operands.cu_seqlens.data == nullptr || operands.sequences > kFewSequences) {
    return segment_of_sequence(operands, rank);
  }
  const int lane = lane_index();
  const int length = lane < operands.sequences ? segment_of_sequence(operands, lane).length : -1;
  int ahead = 0;
#pragma unroll 4
  for (int other = 0; other < operands.sequences; ++other) {
    ahead += __shfl_sync(kAllLanes, length, other) >= length + (other >= lane);
  }
  return segment_of_sequence(operands, __ffs(__ballot_sync(kAllLanes, ahead == rank)) - 1);
}

/// The last segment that starts at or before a chunk slot. The slot may be a wasted one, outside that segment.
__device__ __forceinline__ Segment segment_of_chunk_slot(const Operands& operands, int slot) {
  if (operands.cu_seqlens.data == nullptr) {
    return segment_of_sequence(operands, slot / ((operands.tokens + kChunk - 1) / kChunk));
  }
  int low = 0;
  for (int high = operands.sequences; high - low > 1;) {
    const int middle = low + (high - low) / 2;
    (boundary(operands, middle) / kChunk + middle <= slot ? low : high) = middle;
  }
  return segment_of_sequence(operands, low);
}

__device__ __forceinline__ int64_t offset_of(const TokenTensor& tensor, int batch, int token, int head) {
  return batch * tensor.batch_stride + token * tensor.token_stride + head * tensor.head_stride;
}

template <class T>
__device__ __forceinline__ T* row_of(const TokenTensor& tensor, int batch, int token, int head) {
  return static_cast<T*>(tensor.data) + offset_of(tensor, batch, token, head);
}

/// One head's state in one slot. Its data is null if the tensor is absent or the slot is none.
template <class T>
struct HeadState {
  T* data = nullptr;
  int64_t key_stride = 0;
  int64_t value_stride = 0;

  HeadState() = default;
  __device__ HeadState(const StateTensor& tensor, int64_t slot, int head)
      : key_stride(tensor.key_stride), value_stride(tensor.value_stride) {
    if (tensor.data == nullptr || slot == kNoSlot) return;
    data = static_cast<T*>(tensor.data) + slot * tensor.slot_stride + head * tensor.head_stride;
  }

  __device__ __forceinline__ T* at(int key, int value) const { return data + key * key_stride + value * value_stride; }
};

/// Threads that share out the channels of one head of a tensor, to zero them.
struct Eraser {
  const TokenTensor& tensor;
  int head;
  int channels;
  int thread;
  int threads;

  __device__ void clear(int batch, int first_token, int tokens) const {
#pragma unroll 1
    for (int token = first_token; token < first_token + tokens; ++token) {
#pragma unroll 1
      for (int channel = thread; channel < channels; channel += threads) {
        store_float(tensor.data, tensor.dtype, offset_of(tensor, batch, token, head) + channel, 0);
      }
    }
  }

  /// The tokens that cu_seqlens leaves out would otherwise hold whatever the memory held. Those before the first
  /// sequence fall to its threads, and those after the last to the last one's.
  __device__ void clear_margins(const Operands& operands, int sequence) const {
    if (operands.cu_seqlens.data == nullptr) return;
    if (sequence == 0) clear(0, 0, boundary(operands, 0));
    if (sequence == operands.sequences - 1) {
      const int end = boundary(operands, operands.sequences);
      clear(0, end, operands.tokens - end);
    }
  }
};

}  // namespace tercet::kda::cuda
