#pragma once

#include <algorithm>
#include <array>
#include <cstddef>

#include "cpu/elements.h"
#include "problem.h"

// What the kernels keep in the caller's workspace. K and V are padded with zeros to whole cache lines.

namespace tercet::kda::cpu {

inline constexpr Index kLineBytes = Workspace::kAlignment;
inline constexpr Index kLineFloats = kLineBytes / sizeof(float);
inline constexpr Index kChunkTokens = 16;
/// The backward pass keeps one state per span, and recomputes the chunks inside it.
inline constexpr Index kSpanChunks = 16;
inline constexpr Index kSpanTokens = kSpanChunks * kChunkTokens;

constexpr Index divide_up(Index count, Index unit) { return (count + unit - 1) / unit; }
constexpr Index padded(Index floats) { return divide_up(floats, kLineFloats) * kLineFloats; }

/// Row-major floats whose rows start on cache lines.
struct Matrix {
  float* data = nullptr;
  Index pitch = 0;

  [[nodiscard]] float* operator[](Index row) const { return data + (row * pitch); }
  [[nodiscard]] Matrix from(Index row) const { return {(*this)[row], pitch}; }
};

/// Hands out consecutive parts of a workspace. Without memory it only counts, so one piece of code both sizes a layout
/// and makes it.
class Arena {
 public:
  explicit Arena(void* memory = nullptr) : memory_(static_cast<std::byte*>(memory)) {}

  template <typename T>
  T* take(Index count) {
    void* part = memory_ == nullptr ? nullptr : memory_ + used_;
    used_ += divide_up(count * static_cast<Index>(sizeof(T)), kLineBytes) * kLineBytes;
    return static_cast<T*>(part);
  }

  float* vector(Index size) { return take<float>(padded(size)); }

  /// A pitch that is no multiple of four lines spreads a column over the sets of a cache.
  Matrix matrix(Index rows, Index columns) {
    const Index lines = divide_up(columns, kLineFloats);
    const Index pitch = (lines % 4 == 0 ? lines + 1 : lines) * kLineFloats;
    return {take<float>(padded(rows) * pitch), pitch};
  }

  [[nodiscard]] Index used() const { return used_; }

 private:
  std::byte* memory_;
  Index used_ = 0;
};

/// Up to a chunk of tokens, after the fused norms and gates.
struct Tokens {
  Matrix q;  ///< [token, K], scaled. k's rows follow q's, so that one product serves both.
  Matrix k;
  Matrix log_decay;  ///< [token, K]
  Matrix decay;
  float* beta = nullptr;  ///< [token]

  // For the backward pass.
  float* q_inverse_norm = nullptr;  ///< [token]
  float* k_inverse_norm = nullptr;
  float* beta_slope = nullptr;
  Matrix gate_slope;   ///< [token, K]: d log_decay / d g
  Matrix a_log_slope;  ///< [token, K]: d log_decay / d a_log

  static Tokens carve(Arena& arena, const Problem& problem) {
    Tokens tokens;
    tokens.q = arena.matrix(kChunkTokens, problem.key_size);
    tokens.k = arena.matrix(kChunkTokens, problem.key_size);
    tokens.log_decay = arena.matrix(kChunkTokens, problem.key_size);
    tokens.decay = arena.matrix(kChunkTokens, problem.key_size);
    tokens.beta = arena.vector(kChunkTokens);
    tokens.q_inverse_norm = arena.vector(kChunkTokens);
    tokens.k_inverse_norm = arena.vector(kChunkTokens);
    tokens.beta_slope = arena.vector(kChunkTokens);
    tokens.gate_slope = arena.matrix(kChunkTokens, problem.key_size);
    tokens.a_log_slope = arena.matrix(kChunkTokens, problem.key_size);
    return tokens;
  }
};

/// A decay of the state's rows, as the sum of two floats. One float cannot tell 1 - 1e-8 from 1, and its rounding
/// error would compound over a long sequence.
struct StateDecay {
  float* high = nullptr;  ///< [K]
  float* low = nullptr;

  static StateDecay carve(Arena& arena, const Problem& problem) {
    return {arena.vector(problem.key_size), arena.vector(problem.key_size)};
  }
};

/// One chunk's algebra. D(j, i) is the product of the decays of tokens j + 1 to i.
struct Chunk {
  Tokens tokens;
  Matrix decayed_q;  ///< [i, K]: q_i D(-1, i). decayed_k's rows follow.
  Matrix decayed_k;
  Matrix q_scores;  ///< [i, j]: q_i . k_j D(j, i), for j <= i
  Matrix k_scores;  ///< [i, j]: k_i . k_j D(j, i), for j < i
  Matrix end_keys;  ///< [K, j]: k_j D(j, last)
  StateDecay decay;
  Matrix residuals;  ///< [i, V]: v_i less what the state recalls for k_i
  Matrix updates;    ///< [i, V]: beta_i times that

  static Chunk carve(Arena& arena, const Problem& problem) {
    Chunk chunk;
    chunk.tokens = Tokens::carve(arena, problem);
    chunk.decayed_q = arena.matrix(kChunkTokens, problem.key_size);
    chunk.decayed_k = arena.matrix(kChunkTokens, problem.key_size);
    chunk.q_scores = arena.matrix(kChunkTokens, kChunkTokens);
    chunk.k_scores = arena.matrix(kChunkTokens, kChunkTokens);
    chunk.end_keys = arena.matrix(problem.key_size, kChunkTokens);
    chunk.decay = StateDecay::carve(arena, problem);
    chunk.residuals = arena.matrix(kChunkTokens, problem.value_size);
    chunk.updates = arena.matrix(kChunkTokens, problem.value_size);
    return chunk;
  }
};

struct ForwardScratch {
  float* dt_bias = nullptr;  ///< [K]
  Chunk chunk;
  Matrix state;  ///< [K, V]
  Matrix reads;  ///< [2 * token, V]: what decayed_q and decayed_k read from the state

  static ForwardScratch carve(Arena& arena, const Problem& problem) {
    return {arena.vector(problem.key_size), Chunk::carve(arena, problem),
            arena.matrix(problem.key_size, problem.value_size), arena.matrix(2 * kChunkTokens, problem.value_size)};
  }
};

struct RecurrentScratch {
  float* dt_bias = nullptr;  ///< [K]
  Tokens tokens;
  StateDecay decay;
  Matrix values;  ///< [token, V]: v, and then o
  Matrix state;   ///< [K, V] or [V, K]

  static RecurrentScratch carve(Arena& arena, const Problem& problem) {
    const Index side = std::max(problem.key_size, problem.value_size);
    return {arena.vector(problem.key_size), Tokens::carve(arena, problem), StateDecay::carve(arena, problem),
            arena.matrix(kChunkTokens, problem.value_size), arena.matrix(side, side)};
  }
};

/// The gradients inside one chunk.
struct ChunkGradients {
  Matrix reads;     ///< [2 * token, V]: o's gradient, then minus v's
  Matrix updates;   ///< [token, V]
  Matrix decayed;   ///< [2 * token, K]
  Matrix scores;    ///< [2 * token, token]
  Matrix end_keys;  ///< [token, K]
  Matrix q;         ///< [token, K]
  Matrix k;
  Matrix gate;  ///< [token, K]: of the log decay, and then of g
  float* beta = nullptr;

  static ChunkGradients carve(Arena& arena, const Problem& problem) {
    ChunkGradients gradients;
    gradients.reads = arena.matrix(2 * kChunkTokens, problem.value_size);
    gradients.updates = arena.matrix(kChunkTokens, problem.value_size);
    gradients.decayed = arena.matrix(2 * kChunkTokens, problem.key_size);
    gradients.scores = arena.matrix(2 * kChunkTokens, kChunkTokens);
    gradients.end_keys = arena.matrix(kChunkTokens, problem.key_size);
    gradients.q = arena.matrix(kChunkTokens, problem.key_size);
    gradients.k = arena.matrix(kChunkTokens, problem.key_size);
    gradients.gate = arena.matrix(kChunkTokens, problem.key_size);
    gradients.beta = arena.vector(kChunkTokens);
    return gradients;
  }
};

struct BackwardScratch {
  struct Record {
    Chunk chunk;
    Matrix transposed_state;  ///< [V, K], before the chunk
  };

  float* dt_bias = nullptr;  ///< [K]
  Matrix state;              ///< [K, V]
  Matrix state_gradient;
  Matrix transposed_state_gradient;  ///< [V, K]
  Matrix transposed_updates;         ///< [V, token]
  Matrix reads;                      ///< [token, V]
  ChunkGradients gradients;
  std::array<Record, kSpanChunks> span;
  Matrix checkpoints;  ///< [span * K, V]: the state before each span but the last

  static BackwardScratch carve(Arena& arena, const Problem& problem) {
    BackwardScratch scratch;
    scratch.dt_bias = arena.vector(problem.key_size);
    scratch.state = arena.matrix(problem.key_size, problem.value_size);
    scratch.state_gradient = arena.matrix(problem.key_size, problem.value_size);
    scratch.transposed_state_gradient = arena.matrix(problem.value_size, problem.key_size);
    scratch.transposed_updates = arena.matrix(problem.value_size, kChunkTokens);
    scratch.reads = arena.matrix(kChunkTokens, problem.value_size);
    scratch.gradients = ChunkGradients::carve(arena, problem);
    for (Record& record : scratch.span) {
      record = {Chunk::carve(arena, problem), arena.matrix(problem.value_size, problem.key_size)};
    }
    scratch.checkpoints = arena.matrix(problem.tokens / kSpanTokens * padded(problem.key_size), problem.value_size);
    return scratch;
  }
};

}  // namespace tercet::kda::cpu
