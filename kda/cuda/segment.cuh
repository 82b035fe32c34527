#pragma once

#include <cstdint>

#include "cuda/params.h"
#include "cuda/ptx/elements.cuh"

// Where a block's work lies. cu_seqlens is read only here, and clamped, so no value of it leads out of bounds.

namespace tercet::kda::cuda {

/// A run of tokens that one state passes through.
struct Segment {
  int sequence;  ///< the slot of its first and last state
  int batch;
  int start;
  int length;
  int first_chunk_slot;  ///< where its chunks' checkpoints begin

  __device__ int chunks() const { return (length + kChunk - 1) / kChunk; }
  __device__ int first_token(int chunk) const { return start + chunk * kChunk; }
  __device__ int tokens_in(int chunk) const { return min(kChunk, length - chunk * kChunk); }

  template <Pass kPass>
  __device__ int chunk_at(int step) const {
    return kPass == Pass::reverse ? chunks() - 1 - step : step;
  }
};

__device__ __forceinline__ int boundary(const Operands& operands, int index) {
  const VectorTensor& bounds = operands.cu_seqlens;
  const int64_t value = bounds.dtype == DType::int32 ? static_cast<const int32_t*>(bounds.data)[index * bounds.stride]
                                                     : static_cast<const int64_t*>(bounds.data)[index * bounds.stride];
  return static_cast<int>(min(max(value, int64_t{0}), int64_t{operands.tokens}));
}

/// A packed sequence's chunk slots start at start / kChunk + sequence. That wastes at most one slot a sequence, and
/// needs no prefix sum.
__device__ __forceinline__ Segment segment_of_sequence(const Operands& operands, int sequence) {
  if (operands.cu_seqlens.data == nullptr) {
    return {sequence, sequence, 0, operands.tokens, sequence * ((operands.tokens + kChunk - 1) / kChunk)};
  }
  const int start = boundary(operands, sequence);
  return {sequence, 0, start, max(boundary(operands, sequence + 1) - start, 0), start / kChunk + sequence};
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

template <class T>
__device__ __forceinline__ T* state_of(const StateTensor& tensor, int64_t slot, int head) {
  return static_cast<T*>(tensor.data) + slot * tensor.slot_stride + head * tensor.head_stride;
}

/// Zeroes one head of the tokens that cu_seqlens leaves out, which would otherwise hold whatever the memory held.
/// Those before the first sequence fall to its threads, and those after the last to the last one's.
__device__ inline void clear_padding(const Operands& operands, const TokenTensor& tensor, int sequence, int head,
                                     int channels, int thread, int threads) {
  if (operands.cu_seqlens.data == nullptr) return;
  const auto clear = [&](int begin, int end) {
    for (int token = begin; token < end; ++token) {
#pragma unroll 1
      for (int channel = thread; channel < channels; channel += threads) {
        store_float(tensor.data, tensor.dtype, offset_of(tensor, 0, token, head) + channel, 0);
      }
    }
  };
  if (sequence == 0) clear(0, boundary(operands, 0));
  if (sequence == operands.sequences - 1) clear(boundary(operands, operands.sequences), operands.tokens);
}

}  // namespace tercet::kda::cuda
