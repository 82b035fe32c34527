// The algebra of one chunk, forward. Decays are only ever multiplied, so no gate can overflow or cancel.

#if defined(TERCET_KDA_CPU_CHUNK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TERCET_KDA_CPU_CHUNK_INL_H
#undef TERCET_KDA_CPU_CHUNK_INL_H
#else
#define TERCET_KDA_CPU_CHUNK_INL_H
#endif

#include <array>

#include "cpu/matrix-inl.h"
#include "cpu/scratch.h"

HWY_BEFORE_NAMESPACE();
namespace tercet::kda::cpu::HWY_NAMESPACE {

/// Fills decayed_q, decayed_k and decay.
inline void decay_from_start(const Chunk chunk, Index keys) {
  const Tokens& tokens = chunk.tokens;
  for (Index at = 0; at < keys; at += kLanes) {
    Vector decay = splat(1.0F);
    Vector log_decay = zero();
    for (Index token = 0; token < kChunkTokens; ++token) {
      decay *= load(tokens.decay[token] + at);
      log_decay += load(tokens.log_decay[token] + at);
      store(load(tokens.q[token] + at) * decay, chunk.decayed_q[token] + at);
      store(load(tokens.k[token] + at) * decay, chunk.decayed_k[token] + at);
    }
    store_decay(log_decay, decay, chunk.decay, at);
  }
}

inline constexpr Index kScoreRows = 4;

/// Carries a vector of keys, one token to a lane, past kScoreRows tokens, and scores each of those against it.
HWY_INLINE void score_rows(const Chunk& chunk, Index keys, Index first_row, Index first_lane) {
  const Matrix q = chunk.tokens.q.from(first_row);
  const Matrix k = chunk.tokens.k.from(first_row);
  const Matrix decay = chunk.tokens.decay.from(first_row);
  const Vector lanes = hn::Iota(Floats(), static_cast<float>(first_lane));
  std::array<Vector, kScoreRows> q_scores;
  std::array<Vector, kScoreRows> k_scores;
  std::array<hn::Mask<Floats>, kScoreRows> earlier;
  for (Index row = 0; row < kScoreRows; ++row) {
    q_scores[row] = k_scores[row] = zero();
    earlier[row] = hn::Lt(lanes, splat(static_cast<float>(first_row + row)));
  }
  float* carried = chunk.end_keys.data + first_lane;
  const bool started = first_row > first_lane;
  for (Index channel = 0; channel < keys; ++channel, carried += kChunkTokens) {
    Vector key = started ? load(carried) : zero();
    TERCET_UNROLL(4)
    for (Index row = 0; row < kScoreRows; ++row) {
      const Vector own_key = splat(k[row][channel]);
      key = hn::IfThenElse(earlier[row], key * splat(decay[row][channel]), own_key);
      q_scores[row] = hn::MulAdd(key, splat(q[row][channel]), q_scores[row]);
      k_scores[row] = hn::MulAdd(key, own_key, k_scores[row]);
    }
    store(key, carried);
  }
  for (Index row = 0; row < kScoreRows; ++row) {
    store(q_scores[row], chunk.q_scores[first_row + row] + first_lane);
    store(k_scores[row], chunk.k_scores[first_row + row] + first_lane);
  }
}

/// Fills all of a chunk that does not depend on the state or on v. `keys` is padded.
HWY_NOINLINE inline void prepare_chunk(const Chunk& chunk, Index keys) {
  static_assert(kChunkTokens == kLineFloats, "end_keys and the scores have a pitch of one chunk");
  decay_from_start(chunk, keys);
  for (Index lane = 0; lane < kChunkTokens; lane += kLanes) {
    for (Index row = lane - (lane % kScoreRows); row < kChunkTokens; row += kScoreRows) {
      score_rows(chunk, keys, row, lane);
    }
  }
}

/// Turns v, in `residuals`, into the residuals and the updates, by forward substitution: that is the recurrence itself,
/// so it is as stable. `recalled` is decayed_k times the state.
HWY_NOINLINE inline void solve_updates(const Chunk& chunk, Matrix recalled, Index values) {
  const Matrix scores{chunk.k_scores.data, kChunkTokens};
  const Matrix residuals = chunk.residuals;
  const Matrix stored = chunk.updates;
  const float* beta = chunk.tokens.beta;
  for (Index at = 0; at < values; at += kLanes) {
    std::array<Vector, kChunkTokens> updates;
    TERCET_UNROLL(16)
    for (Index token = 0; token < kChunkTokens; ++token) {
      Vector residual = load(residuals[token] + at) - load(recalled[token] + at);
      TERCET_UNROLL(16)
      for (Index earlier = 0; earlier < token; ++earlier) {
        residual = hn::NegMulAdd(splat(scores[token][earlier]), updates[earlier], residual);
      }
      updates[token] = residual * splat(beta[token]);
      store(residual, residuals[token] + at);
      store(updates[token], stored[token] + at);
    }
  }
}

/// Adds what each query reads from the chunk's own updates. It never touches a later one, which might be NaN.
HWY_NOINLINE inline void add_own_updates(const Chunk& chunk, Matrix outputs, Index values) {
  const Matrix scores{chunk.q_scores.data, kChunkTokens};
  const Matrix stored = chunk.updates;
  for (Index at = 0; at < values; at += kLanes) {
    std::array<Vector, kChunkTokens> updates;
    TERCET_UNROLL(16)
    for (Index token = 0; token < kChunkTokens; ++token) {
      updates[token] = load(stored[token] + at);
      Vector output = load(outputs[token] + at);
      TERCET_UNROLL(16)
      for (Index earlier = 0; earlier <= token; ++earlier) {
        output = hn::MulAdd(splat(scores[token][earlier]), updates[earlier], output);
      }
      store(output, outputs[token] + at);
    }
  }
}

inline void advance_state(const Chunk& chunk, Extent extent, Matrix state, Prefetcher& prefetcher) {
  advance(plain(chunk.end_keys, kChunkTokens), chunk.updates, extent, chunk.decay, state, prefetcher);
}

}  // namespace tercet::kda::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
