#pragma once

#include "cuda/segment.cuh"

// What one block of a scan does: which tokens, head and values it takes, and where its state comes from and goes.

namespace tercet::kda::cuda {

/// The three forms of the pipeline.
enum class Pass : uint8_t {
  forward,     ///< gives the outputs
  checkpoint,  ///< the same without queries
  reverse,     ///< walks back with the state's gradient
};

struct Walk {
  Segment segment;
  Task task;
  int head;
  int first_value;
  int values;

  static __device__ __forceinline__ Walk of_block(const Operands& operands, const ScanGrid& grid) {
    int rest = blockIdx.x;
    const auto take = [&](int count) {
      const int digit = rest % count;
      rest /= count;
      return digit;
    };
    Walk walk;
    walk.first_value = take(grid.parts) * grid.block_values;
    walk.head = take(operands.value_heads);
    walk.task = static_cast<Task>(static_cast<int>(grid.first_task) + take(grid.tasks));
    walk.segment = segment_in_list(operands, grid.segments, rest);
    walk.values = min((walk.task == Task::matrix ? operands.key_size : operands.value_size) - walk.first_value,
                      grid.block_values);
    return walk;
  }

  __device__ __forceinline__ bool summarizes() const { return task >= Task::offset; }
  /// A segment's matrix is what becomes of the identity when all values are zero.
  __device__ __forceinline__ bool has_values() const { return task != Task::matrix; }
  __device__ __forceinline__ bool is_reverse() const {
    return task == Task::state_gradients || task == Task::gradient_offset;
  }
  __device__ __forceinline__ bool opens_sequence() const {
    return is_reverse() ? segment.is_last() : segment.is_first();
  }
  __device__ __forceinline__ bool closes_sequence() const {
    return is_reverse() ? segment.is_first() : segment.is_last();
  }

  /// The piece that opens a sequence starts from its true state, so composing needs no matrix of it.
  __device__ __forceinline__ bool is_needed(Goal goal) const {
    if (segment.pieces == 0 || values <= 0) return false;
    if (task == Task::matrix) {
      return (!segment.is_first() || goal != Goal::first_states) && (!segment.is_last() || goal == Goal::transition);
    }
    return !summarizes() || goal != Goal::first_states || !closes_sequence();
  }

  template <Pass kPass>
  __device__ __forceinline__ int chunk_at(int step) const {
    return kPass == Pass::reverse ? segment.chunks() - 1 - step : step;
  }

  /// The last step that begins at or before a position in the sequence; -1 if the position is another segment's.
  __device__ __forceinline__ int step_of_position(int64_t position) const {
    const int end = segment.offset + segment.length;
    const bool is_own = position >= segment.offset && (position < end || (position == end && segment.is_last()));
    return is_own ? (static_cast<int>(position) - segment.offset) / kChunk : -1;
  }

  /// Even a split sequence's first piece takes its state from the workspace, since its last may already have
  /// overwritten the caller's.
  __device__ __forceinline__ HeadState<float> first_state(const ScanParams& params) const {
    if (!summarizes() && segment.pieces > 1) return {params.piece_states, segment.piece_slot, head};
    return {params.first_state, opens_sequence() ? params.operands.slots.initial_slot(segment.sequence) : kNoSlot,
            head};
  }

  __device__ __forceinline__ HeadState<float> last_state(const ScanParams& params) const {
    if (summarizes()) {
      return {task == Task::matrix ? params.piece_matrices : params.piece_states, segment.piece_slot, head};
    }
    const int slot = params.operands.slots.final_slot(segment.sequence, segment.length == 0);
    return {params.last_state, closes_sequence() ? slot : kNoSlot, head};
  }
};

}  // namespace tercet::kda::cuda
