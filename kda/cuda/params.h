#pragma once

#include <cuda.h>

#include <cstdint>

#include "tercet/kda/arguments.h"

// What the host hands to the kernels. Strides count elements, and a null pointer stands for an absent tensor.

namespace tercet::kda::cuda {

/// Tokens in a chunk: one side of a tensor-core tile.
constexpr int kChunk = 16;
/// Bytes in a row of a shared-memory block, which is what the widest TMA swizzle spans.
constexpr int kBlockRowBytes = 128;
/// V is one of these two, and is known only at run time.
constexpr int kMinValueSize = 64;
constexpr int kMaxValueSize = 128;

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
  int tokens;
  int sequences;
  int value_heads;
  int values_per_key_head;
  int value_size;
  float scale;
  float lower_bound;
  Gate gate;
  Beta beta_form;
  bool normalize_qk;
};

/// The three walks along a sequence, which share one pipeline.
enum class Pass : std::uint8_t {
  forward,     ///< writes the outputs
  checkpoint,  ///< the same walk, but writes every chunk's state and residuals for the backward pass
  reverse,     ///< walks back with the state's gradient, and writes it and the residuals' gradients
};

struct ScanParams {
  CUtensorMap q_map, k_map, g_map;
  CUtensorMap value_map;  ///< v, or in reverse the gradient of o
  Operands operands;
  TokenTensor result;  ///< o, the residuals or their gradients
  StateTensor first_state, last_state;
  StateTensor intermediate_states;
  std::int64_t* first_intermediates;  ///< [N], only for packed sequences: where each one's begin
  std::int64_t intermediate_capacity;
  int chunks_per_intermediate;
  void* checkpoints;  ///< [chunk slots, HV, K * V] in q's type, as the scan's registers hold them
};

struct GradientParams {
  Operands operands;
  TokenTensor d_o, residuals;
  TokenTensor d_q, d_k, d_g, d_beta;
  TokenTensor d_v;  ///< holds the reverse pass's result on entry
  const void* states;
  const void* state_gradients;
  float* gate_partials;  ///< optional [chunk slots, HV, K, 2]: each chunk's share of d dt_bias and d A_log
  VectorTensor d_a_log, d_dt_bias;
  int chunk_slots;
};

struct RecurrentParams {
  Operands operands;
  TokenTensor o;
  StateTensor initial_state, final_state;
};

}  // namespace tercet::kda::cuda
