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

__device__ __forceinline__ Segment segment_of_sequence(const Operands& operands, int sequence) {
  Segment segment{.sequence = sequence, .pieces = 1};
  if (operands.cu_seqlens.data == nullptr) {
    segment.batch = sequence;
    segment.length = operands.tokens;
  } else {
    segment.start = boundary(operands, sequence);
    segment.length = max(boundary(operands, sequence + 1) - segment.start, 0);
  }
  return segment;
}

__device__ __forceinline__ Segment piece_of(Segment sequence, const Split& split, int piece, int first_slot) {
  const int offset = piece * split.piece_chunks * kChunk;
  sequence.start += offset;
  sequence.length = min(sequence.length - offset, split.piece_chunks * kChunk);
  sequence.offset = offset;
  sequence.piece = piece;
  sequence.pieces = split.pieces;
  sequence.piece_slot = first_slot + piece;
  return sequence;
}

/// For a whole warp. Of a few sequences each lane takes one, and they do what plan.cu does for many.
__device__ __forceinline__ Segment segment_in_list(const Operands& operands, const SegmentList& list, int index) {
  const Plan& plan = list.plan;
  if (list.entries != nullptr) return list.entries[index];
  if (operands.cu_seqlens.data == nullptr && !plan.may_split && !plan.summarizes_unsplit) {
    return segment_of_sequence(operands, index);
  }
  const int lane = lane_index();
  const bool exists = lane < operands.sequences;
  const int chunks = exists ? segment_of_sequence(operands, lane).chunks() : 0;
  const Split split = plan.split(chunks, sum_over_lanes<kWarpSize>(int64_t{chunks}));
  const int summaries = exists ? plan.summaries(split) : 0;
  const int first_slot = running_sum(summaries) - summaries;

  int first = first_slot, count = summaries;
  if (!list.of_summaries) {
    first = 0, count = exists ? split.pieces : 0;
#pragma unroll 4
    for (int other = 0; other < operands.sequences; ++other) {
      const bool is_ahead = __shfl_sync(kAllLanes, split.piece_chunks, other) >= split.piece_chunks + (other >= lane);
      first += is_ahead * __shfl_sync(kAllLanes, count, other);
    }
  }
  const int owner = __ffs(__ballot_sync(kAllLanes, first <= index && index < first + count)) - 1;
  if (owner < 0) return {};
  const auto of_owner = [&](int value) { return __shfl_sync(kAllLanes, value, owner); };
  return piece_of(segment_of_sequence(operands, owner), {of_owner(split.pieces), of_owner(split.piece_chunks)},
                  index - of_owner(first), of_owner(first_slot));
}

template <int kSpan>
__device__ __forceinline__ int spans_in(int tokens) {
  return (static_cast<unsigned>(tokens) + kSpan - 1) / kSpan;
}

/// Where a segment's checkpoints begin. Packed, this wastes at most one slot a sequence, and needs no prefix sum.
template <int kSpan>
__device__ __forceinline__ int first_span_slot(const Operands& operands, const Segment& segment) {
  static_assert(SplitRule::kPieceAlignment * kChunk % kSpan == 0, "pieces begin where spans do");
  const int stride = operands.cu_seqlens.data == nullptr ? spans_in<kSpan>(operands.tokens) : 1;
  return segment.start / kSpan + segment.sequence * stride;
}

/// The last sequence that starts at or before a slot. The slot may be a wasted one, outside that sequence.
template <int kSpan>
__device__ __forceinline__ Segment sequence_of_span_slot(const Operands& operands, int slot) {
  if (operands.cu_seqlens.data == nullptr)
    return segment_of_sequence(operands, slot / spans_in<kSpan>(operands.tokens));
  int low = 0;
  for (int high = operands.sequences; high - low > 1;) {
    const int middle = low + (high - low) / 2;
    (boundary(operands, middle) / kSpan + middle <= slot ? low : high) = middle;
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
