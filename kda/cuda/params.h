#pragma once

#include <cuda.h>

#include <cstdint>

#include "slot_table.h"
#include "splitting.h"
#include "tercet/kda/arguments.h"

// What the host hands to the kernels. Strides count elements, and a null pointer stands for an absent tensor.

namespace tercet::kda::cuda {

/// Tokens in a chunk: one side of a tensor-core tile.
constexpr int kChunk = 16;
/// Bytes in a row of a shared-memory block, which is what the widest TMA swizzle spans.
constexpr int kBlockRowBytes = 128;
/// V is a multiple of this, and is known only at run time.
constexpr int kMinValueSize = 64;

/// What Ada and the smaller Ampere and Blackwell chips give a block.
constexpr int kLeastSharedBytes = 99 * 1024;

/// Tokens from one checkpoint of the backward pass to the next: as many as fit that.
TERCET_HOST_DEVICE constexpr int span_tokens(int key_size) { return key_size > 128 ? kChunk : 2 * kChunk; }

/// How many values of a head one block of a scan can hold.
TERCET_HOST_DEVICE constexpr int values_per_block(int key_size) { return key_size > 128 ? 64 : 128; }

/// [B, T, heads] or, with a last stride of 1, [B, T, heads, channels].
struct TokenTensor {
  void* data;
  std::int64_t batch_stride;
  std::int64_t token_stride;
  std::int64_t head_stride;
  DType dtype;
};

/// [slots, heads, K, V].
struct StateTensor {
  void* data;
  std::int64_t slot_stride;
  std::int64_t head_stride;
  std::int64_t key_stride;
  std::int64_t value_stride;
};

struct VectorTensor {
  void* data;
  std::int64_t stride;
  DType dtype;
};

/// The inputs and options that every kernel reads.
struct Operands {
  TokenTensor q, k, v, g, beta;
  VectorTensor a_log, dt_bias, cu_seqlens;
  SlotTable slots;
  int tokens;
  int sequences;
  int value_heads;
  int values_per_key_head;
  int key_size;
  int value_size;
  float scale;
  float lower_bound;
  Gate gate;
  Beta beta_form;
  bool normalize_qk;
};

/// A run of tokens that one block walks: a sequence, or one of its pieces.
struct Segment {
  int sequence;
  int batch;
  int start;
  int length;
  int offset;  ///< the sequence's tokens before it
  int piece;
  int pieces;      ///< of its sequence; 0 marks an unused entry of a list
  int piece_slot;  ///< where its summary is kept

  [[nodiscard]] TERCET_HOST_DEVICE int chunks() const { return (length + kChunk - 1) / kChunk; }
  [[nodiscard]] TERCET_HOST_DEVICE int first_token(int chunk) const { return start + (chunk * kChunk); }
  [[nodiscard]] TERCET_HOST_DEVICE int tokens_in(int chunk) const {
    const int rest = length - (chunk * kChunk);
    return rest < kChunk ? rest : kChunk;
  }
  [[nodiscard]] TERCET_HOST_DEVICE bool is_first() const { return piece == 0; }
  [[nodiscard]] TERCET_HOST_DEVICE bool is_last() const { return piece == pieces - 1; }
};

/// A warp splits and orders this many sequences in less time than a planning kernel takes to launch.
constexpr int kFewSequences = 32;

/// What decides a call's segments, besides its boundaries.
struct Plan {
  SplitRule rule;
  std::int64_t most_chunks;  ///< more means that sequences overlap, and then none is split
  bool may_split;
  bool summarizes_unsplit;  ///< whether a sequence of one piece has a summary too

  [[nodiscard]] TERCET_HOST_DEVICE Split split(int chunks, std::int64_t batch_chunks) const {
    return may_split && batch_chunks <= most_chunks ? rule.split(chunks, batch_chunks) : Split{1, chunks};
  }
  [[nodiscard]] TERCET_HOST_DEVICE int summaries(const Split& split) const {
    return split.pieces > 1 || summarizes_unsplit ? split.pieces : 0;
  }
};

/// All the segments, longest first, or else those with a summary, each at its piece_slot.
struct SegmentList {
  Plan plan;
  bool of_summaries;
  int size;
  Segment* entries;  ///< without them each block works out its own
};

struct PlanParams {
  Operands operands;
  SegmentList segments;
  SegmentList pieces;
};

/// What a block of a scan computes. A segment takes its first state S to matrix S + offset, and the gradient dS of its
/// last state to matrix^T dS + gradient_offset.
enum class Task : std::uint8_t {
  outputs,
  checkpoints,      ///< each span's first state, and the residuals, for the backward pass
  state_gradients,  ///< from the end: each span's last state's gradient, and the residuals' gradients
  offset,
  matrix,
  gradient_offset,
};

/// Why pieces are summarised.
enum class Goal : std::uint8_t {
  first_states,    ///< to find the state, and its gradient, with which each piece begins
  transition,      ///< to find the whole sequence's matrix and offset
  state_gradient,  ///< to find the gradient of the whole sequence's first state
};

/// One direction of a scan. "First" and "last" are in the order of walking.
struct ScanParams {
  CUtensorMap q_map, k_map, g_map, value_map;  ///< only on Hopper
  Operands operands;
  TokenTensor values;  ///< v, or in reverse the gradient of o
  TokenTensor result;  ///< o, the residuals or their gradients
  StateTensor first_state, last_state;
  StateTensor piece_states;    ///< each piece's offset, which composing replaces with its first state
  StateTensor piece_matrices;  ///< [slots, heads, K, K]
  StateTensor intermediate_states;
  std::int64_t* first_intermediates;  ///< [N], only for more than a few packed sequences: where each one's begin
  std::int64_t intermediate_capacity;
  int chunks_per_intermediate;
  void* checkpoints;  ///< [span slots, HV, K * V] in q's type, as the scan's registers hold them
  void* remainders;   ///< likewise [span slots, HV, 16 * V]: what rounding took from a span's first residuals
};

/// A block for each segment, task, head and part of the values.
struct ScanGrid {
  SegmentList segments;
  Task first_task;
  int tasks;
  Goal goal;
  int block_values;  ///< how many of a head's values a block takes
  int parts;         ///< and so how many blocks a head takes
  int shared_bytes;  ///< the most that a block may use
};

struct ComposeParams {
  Operands operands;
  SegmentList pieces;
  Task task;  ///< which of the three parts of a summary is composed
  int columns;
  StateTensor first_state, piece_states, piece_matrices;
  StateTensor whole;  ///< if present it gets the whole sequence's part, and no first states are written
};

struct GradientParams {
  Operands operands;
  TokenTensor d_o, residuals;
  TokenTensor d_q, d_k, d_g, d_beta;
  TokenTensor d_v;  ///< holds the reverse pass's result on entry
  const void* states;
  const void* state_gradients;
  const void* remainders;
  float* group_sums;     ///< [span slots, H, 2, span, K], if value heads share a key head: dq and dk so far
  float* gate_partials;  ///< optional [span slots, HV, K, 2]: each span's share of d dt_bias and d A_log
  VectorTensor d_a_log, d_dt_bias;
  int span_slots;
};

struct RecurrentParams {
  Operands operands;
  TokenTensor o;
  StateTensor initial_state, final_state;
  /// The scan saves states at the start of a chunk. With this, the kernel takes each on to its position instead.
  bool finishes_saves;
};

}  // namespace tercet::kda::cuda
