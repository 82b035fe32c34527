#pragma once

#include "cuda/activations.cuh"
#include "cuda/ptx/warp.cuh"
#include "cuda/segment.cuh"

// What one block of the gradients' kernel works on: the tokens between two checkpoints, for one head.
//
// W is the residuals, and Y the gradient of v short of its factor beta. q and k stay as they came: their norms, beta
// and the scale are factors on the sums over values. See docs/kda-kernels.md.

namespace tercet::kda::cuda {

/// Tokens in a run: the depth of a tf32 product.
constexpr int kRun = 8;

struct Span {
  int slot;
  int batch;
  int first_token;
  int tokens;
  int key_head;
  int member;  ///< which of the key head's value heads
  int head;
};

template <class Variant>
struct SpanStorage {
  using T = typename Variant::Element;
  static constexpr int kKeySize = Variant::kKeySize;
  static constexpr int kTokens = span_tokens(kKeySize);
  static constexpr int kChunks = kTokens / kChunk;
  static constexpr int kRuns = kTokens / kRun;
  static constexpr int kThreads = 2 * kKeySize;
  static constexpr int kPairTiles = 2 * kChunks - 1;

  // The paddings keep tensor-core loads and stores free of bank conflicts.
  using KeyRow = T[kKeySize + 8];
  using ValueRow = T[Variant::Chip::kMaxValueSize + 8];
  using FloatRow = float[kKeySize + 4];
  static constexpr int kPairPitch = kChunk + 2;

  struct Values {
    ValueRow d_o[kTokens], y[kTokens], w[kTokens];
    ValueRow w_remainder[kChunk];  ///< what rounding took from the first chunk's
  };

  /// What reaches each run from outside it. The last stage but one replaces the first three with dq, dk and dg.
  struct Channels {
    FloatRow read_by_q[kTokens], read_by_k[kTokens], written[kTokens];
    float passing[kRuns][kKeySize];  ///< the gradient of a whole run's decay
    float2 gate_sums[2][kKeySize];   ///< shares of d dt_bias and d A_log
  };

  alignas(16) KeyRow q[kTokens], k[kTokens];
  union alignas(16) {
    KeyRow narrow[kTokens];
    FloatRow wide[kTokens];
  } g;
  union alignas(16) {
    Values values;
    Channels channels;
  };
  alignas(16) float2 pair_tiles[kPairTiles][kChunk][kPairPitch];
  alignas(16) float query_factor[kTokens];  ///< the norm's factor times the scale
  alignas(16) float key_factor[kTokens];    ///< the norm's factor times beta
  float beta_slope[kTokens];
  float gate_offset[kKeySize];

  /// The gradients of q_i . k_j and of k_i . k_j, for i >= j.
  __device__ __forceinline__ float2* pair(int j, int i) {
    return &pair_tiles[j / kChunk + i / kChunk][j % kChunk][i % kChunk];
  }
};

/// Calls visit(gate) with the gate's form a constant in each copy of the code.
template <class Visit>
__device__ __forceinline__ void with_constant_form(HeadGate gate, Visit visit) {
  const auto as = [&](Gate form) {
    gate.form = form;
    visit(gate);
  };
  if (gate.form == Gate::bounded) {
    as(Gate::bounded);
  } else if (gate.form == Gate::softplus) {
    as(Gate::softplus);
  } else {
    as(Gate::precomputed);
  }
}

/// The row that a lane names to load or store a 16 x 16 tile whose columns are these rows.
template <class Row>
__device__ __forceinline__ auto* column_tile(Row* rows, int step, int lane) {
  return &rows[lane % 8 + lane / 16 * 8][16 * step + lane / 8 % 2 * 8];
}

}  // namespace tercet::kda::cuda
