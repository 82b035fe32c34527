// The algebra of one chunk, backward.

#if defined(TERCET_KDA_CPU_CHUNK_GRADIENTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TERCET_KDA_CPU_CHUNK_GRADIENTS_INL_H
#undef TERCET_KDA_CPU_CHUNK_GRADIENTS_INL_H
#else
#define TERCET_KDA_CPU_CHUNK_GRADIENTS_INL_H
#endif

#include <array>

#include "cpu/matrix-inl.h"
#include "cpu/scratch.h"

HWY_BEFORE_NAMESPACE();
namespace tercet::kda::cpu::HWY_NAMESPACE {

/// The adjoint of add_own_updates and solve_updates. `gradients.updates` comes with the end state's share, and leaves
/// whole; the second half of `gradients.reads` is filled.
HWY_NOINLINE inline void solve_update_gradients(const Chunk& chunk, const ChunkGradients& gradients, Index values) {
  const Matrix q_scores{chunk.q_scores.data, kChunkTokens};
  const Matrix k_scores{chunk.k_scores.data, kChunkTokens};
  const Matrix outputs = gradients.reads;
  const Matrix recalls = gradients.reads.from(kChunkTokens);
  const Matrix stored = gradients.updates;
  const float* beta = chunk.tokens.beta;
  for (Index at = 0; at < values; at += kLanes) {
    std::array<Vector, kChunkTokens> updates;
    TERCET_UNROLL(16)
    for (Index token = 0; token < kChunkTokens; ++token) {
      updates[token] = load(stored[token] + at);
    }
    TERCET_UNROLL(16)
    for (Index token = kChunkTokens - 1; token >= 0; --token) {
      const Vector output = load(outputs[token] + at);
      const Vector update = hn::MulAdd(splat(q_scores[token][token]), output, updates[token]);
      const Vector recall = hn::Neg(update * splat(beta[token]));
      store(update, stored[token] + at);
      store(recall, recalls[token] + at);
      TERCET_UNROLL(16)
      for (Index earlier = 0; earlier < token; ++earlier) {
        updates[earlier] = hn::MulAdd(splat(q_scores[token][earlier]), output, updates[earlier]);
        updates[earlier] = hn::MulAdd(splat(k_scores[token][earlier]), recall, updates[earlier]);
      }
    }
  }
}

/// The adjoint of prepare_chunk, for one vector of channels. `from_start` is the gradient of the whole chunk's decay.
///
/// A token's gate gets the sum over exactly those paths that cross it. The usual shortcut, a running sum of q dq - k
/// dk, subtracts the paths that do not, and leaves only rounding error when the decay is strong.
HWY_INLINE void carry_gradients_back(const Chunk& chunk, const ChunkGradients& gradients, Index at, Vector from_start) {
  const Matrix q{chunk.tokens.q.data + at, chunk.tokens.q.pitch};
  const Matrix k{chunk.tokens.k.data + at, q.pitch};
  const Matrix decays{chunk.tokens.decay.data + at, q.pitch};
  const Matrix q_scores{gradients.scores.data, kChunkTokens};
  const Matrix k_scores = q_scores.from(kChunkTokens);

  // keys[i][j] is k_j D(j, i), and starts[i] is D(-1, i).
  std::array<std::array<Vector, kChunkTokens>, kChunkTokens> keys;
  std::array<Vector, kChunkTokens> starts;
  std::array<Vector, kChunkTokens> key_gradients;
  for (Index token = 0; token < kChunkTokens; ++token) {
    const Vector decay = load(decays[token]);
    starts[token] = token == 0 ? decay : starts[token - 1] * decay;
    for (Index earlier = 0; earlier < token; ++earlier) {
      keys[token][earlier] = keys[token - 1][earlier] * decay;
    }
    keys[token][token] = load(k[token]);
    key_gradients[token] = load(gradients.end_keys[token] + at);
  }

  for (Index token = kChunkTokens - 1; token >= 0; --token) {
    const Vector query = load(q[token]);
    const Vector key = load(k[token]);
    const Vector decay = load(decays[token]);
    const Vector decayed_q = load(gradients.decayed[token] + at);
    const Vector decayed_k = load(gradients.decayed[kChunkTokens + token] + at);
    const Vector own_score = splat(q_scores[token][token]);
    from_start = hn::MulAdd(decayed_q, query, hn::MulAdd(decayed_k, key, from_start));
    Vector q_gradient = hn::MulAdd(decayed_q, starts[token], own_score * key);
    Vector k_gradient = hn::MulAdd(decayed_k, starts[token], hn::MulAdd(own_score, query, key_gradients[token]));
    Vector gate_gradient = from_start * starts[token];
    from_start *= decay;
    for (Index earlier = 0; earlier < token; ++earlier) {
      const Vector q_score = splat(q_scores[token][earlier]);
      const Vector k_score = splat(k_scores[token][earlier]);
      const Vector carried = keys[token][earlier];
      const Vector carried_gradient = hn::MulAdd(q_score, query, hn::MulAdd(k_score, key, key_gradients[earlier]));
      q_gradient = hn::MulAdd(q_score, carried, q_gradient);
      k_gradient = hn::MulAdd(k_score, carried, k_gradient);
      gate_gradient = hn::MulAdd(carried_gradient, carried, gate_gradient);
      key_gradients[earlier] = carried_gradient * decay;
    }
    store(q_gradient, gradients.q[token] + at);
    store(k_gradient, gradients.k[token] + at);
    store(gate_gradient, gradients.gate[token] + at);
  }
}

/// The sums down one vector of columns of an elementwise product.
HWY_INLINE Vector column_dot(Matrix left, Matrix right, Index rows, Index at) {
  Vector even = zero();
  Vector odd = zero();
  for (Index row = 0; row < rows; row += 2) {
    even = hn::MulAdd(load(left[row] + at), load(right[row] + at), even);
    odd = hn::MulAdd(load(left[row + 1] + at), load(right[row + 1] + at), odd);
  }
  return even + odd;
}

/// Takes the state's gradient from a chunk's end to its start, and fills `scratch.gradients`, which comes with o's.
HWY_NOINLINE inline void reverse_chunk(const BackwardScratch::Record& record, Extent state,
                                       const BackwardScratch& scratch, Prefetcher& prefetcher) {
  const Chunk& chunk = record.chunk;
  const ChunkGradients& gradients = scratch.gradients;
  const auto [keys, values] = state;

  multiply(transposed(chunk.end_keys, keys), scratch.state_gradient, {kChunkTokens, values}, gradients.updates,
           prefetcher);
  solve_update_gradients(chunk, gradients, values);
  for (Index token = 0; token < kChunkTokens; ++token) {
    gradients.beta[token] = dot(gradients.updates[token], chunk.residuals[token], values);
  }

  transpose(scratch.state_gradient, state, scratch.transposed_state_gradient);
  advance(transposed(chunk.decayed_q, 2 * kChunkTokens), gradients.reads, state, chunk.decay, scratch.state_gradient,
          prefetcher);

  transpose(chunk.updates, {kChunkTokens, values}, scratch.transposed_updates);
  multiply(plain(gradients.reads, values), scratch.transposed_updates, {2 * kChunkTokens, kChunkTokens},
           gradients.scores, prefetcher);
  multiply(plain(gradients.reads, values), record.transposed_state, {2 * kChunkTokens, keys}, gradients.decayed,
           prefetcher);
  multiply(plain(chunk.updates, values), scratch.transposed_state_gradient, {kChunkTokens, keys}, gradients.end_keys,
           prefetcher);
  for (Index at = 0; at < keys; at += kLanes) {
    carry_gradients_back(chunk, gradients, at,
                         column_dot(record.transposed_state, scratch.transposed_state_gradient, values, at));
  }
}

}  // namespace tercet::kda::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
