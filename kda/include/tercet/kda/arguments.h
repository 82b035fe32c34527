#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "tercet/kda/tensor_view.h"

// Kimi Delta Attention. Each value head has a K x V state S, and each token does
//
//   S <- diag(exp g) S      u = beta (v - S^T k)      S <- S + k u^T      o = scale S^T q
//
// B is the batch, T the tokens, H the query and key heads, HV the value heads (a multiple of H) and N the sequences.
// A state is always indexed [.., K, V]: to store it value-first, swap the view's last two strides.

namespace tercet::kda {

/// How the input `g` becomes a log decay.
enum class Gate : std::uint8_t {
  precomputed,  ///< g is the log decay
  softplus,     ///< -exp(a_log) softplus(g + dt_bias)
  bounded,      ///< lower_bound sigmoid(exp(a_log) (g + dt_bias))
};

/// How the input `beta` becomes a write strength.
enum class Beta : std::uint8_t {
  precomputed,
  sigmoid,
  double_sigmoid,  ///< 2 sigmoid(beta), which allows negative eigenvalues
};

struct Options {
  std::optional<float> scale;  ///< K^-1/2 by default
  Gate gate = Gate::precomputed;
  float lower_bound = -5.0F;  ///< for Gate::bounded; negative
  Beta beta = Beta::precomputed;
  bool normalize_qk = false;  ///< x / sqrt(sum x^2 + 1e-6)
  /// Keeps a sequence's bits from depending on the rest of its batch. On the CPU they never do.
  bool batch_invariant = false;
};

/// Serving: with `own`, initial_state and final_state are a pool [S, HV, K, V], usually the same one, and these say
/// which of its slots each sequence uses. All are int32 or int64. A negative slot is none. One past the pool's end is
/// refused on the CPU, and is none on a GPU. A slot that one sequence writes may be used by no other.
struct Slots {
  /// [N]: where the final state goes. A sequence with none is padding: it touches no state, and its outputs are zero.
  /// For recurrent_forward it may be [N, M] instead, and the state after token t goes to own[n, t].
  TensorView own;
  TensorView accepted_tokens;  ///< optional [N], from 1 to M: the sequence's own slot is own[n, accepted - 1]
  TensorView initial;          ///< optional [N]: where to start from, in place of the own slot; from zero if none
  /// Optional [N, P], for chunk_forward: the state after save_positions[n, p] tokens also goes to save_slots[n, p].
  TensorView save_positions;
  TensorView save_slots;
};

struct Inputs {
  TensorView q;              ///< [B, T, H, K]
  TensorView k;              ///< [B, T, H, K], in q's type
  TensorView v;              ///< [B, T, HV, V], in q's type
  TensorView g;              ///< [B, T, HV, K], in q's type or float32
  TensorView beta;           ///< [B, T, HV], any float type
  TensorView a_log;          ///< optional [HV], any float type; zero if absent
  TensorView dt_bias;        ///< optional [HV * K], any float type; zero if absent
  TensorView initial_state;  ///< optional [N, HV, K, V], float32; zero if absent
  TensorView cu_seqlens;     ///< optional [N + 1], int32 or int64, which packs N sequences into B = 1; else N = B
  Slots slots = {};          ///< not for chunk_backward
};

struct Outputs {
  TensorView o;            ///< [B, T, HV, V], in q's type
  TensorView final_state;  ///< optional [N, HV, K, V], float32; may be the same memory as initial_state
  /// Optional, from chunk_forward only: [C, HV, K, V] in q's type, the state before every `state_interval` tokens of
  /// each sequence, one sequence after another. Those past C are not written.
  TensorView intermediate_states;
  int state_interval = 64;  ///< 32 or 64
};

/// Gradients of the loss with respect to the outputs.
struct OutputGradients {
  TensorView o;            ///< [B, T, HV, V], in q's type
  TensorView final_state;  ///< optional [N, HV, K, V], float32
};

/// Gradients of the loss with respect to the inputs, each with its input's shape and type. All are overwritten.
struct InputGradients {
  TensorView q;
  TensorView k;
  TensorView v;
  TensorView g;
  TensorView beta;
  TensorView a_log;          ///< optional
  TensorView dt_bias;        ///< optional
  TensorView initial_state;  ///< optional
};

/// Scratch memory on the kernel's device, aligned to kAlignment. Its contents do not matter before or after a call.
struct Workspace {
  static constexpr std::size_t kAlignment = 64;

  void* data = nullptr;
  std::size_t bytes = 0;
};

}  // namespace tercet::kda
