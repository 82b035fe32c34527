// The fused steps on either side of the recurrence: norms, gates and beta, and their gradients.

#if defined(TERCET_KDA_CPU_TOKENS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TERCET_KDA_CPU_TOKENS_INL_H
#undef TERCET_KDA_CPU_TOKENS_INL_H
#else
#define TERCET_KDA_CPU_TOKENS_INL_H
#endif

#include <algorithm>
#include <cmath>

#include "cpu/kernels.h"
#include "cpu/transfer-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tercet::kda::cpu::HWY_NAMESPACE {

inline constexpr float kNormEpsilon = 1e-6F;

/// Some consecutive tokens of a sequence, at most a chunk.
struct TokenRange {
  Index first;
  Index count;
};

HWY_INLINE TokenRange chunk_at(const Task& task, Index first) {
  return {first, std::min(kChunkTokens, task.sequence.length - first)};
}

/// Reads one task's tokens.
class TokenReader {
 public:
  /// `dt_bias` is room for the head's bias.
  TokenReader(const Task& task, float* dt_bias) : task_(&task), dt_bias_(dt_bias), keys_(task.problem->key_size) {
    const Inputs& inputs = *task.inputs;
    if (inputs.a_log.present()) {
      rate_ = std::exp(vector_of(inputs.a_log).get(task.head));
    }
    if (inputs.dt_bias.present()) {
      load_rows({vector_of(inputs.dt_bias).from(task.head * keys_), 0}, {1, keys_}, {dt_bias, 0});
    } else {
      fill({dt_bias, 0}, {1, padded(keys_)}, 0.0F);
    }
  }

  template <bool kSlopes>
  void read(TokenRange range, const Tokens& tokens) const {
    const Inputs& inputs = *task_->inputs;
    const Extent extent{range.count, keys_};
    load_rows(task_->tokens(inputs.q, task_->key_head()).from(range.first), extent, tokens.q);
    load_rows(task_->tokens(inputs.k, task_->key_head()).from(range.first), extent, tokens.k);
    load_rows(task_->tokens(inputs.g).from(range.first), extent, tokens.log_decay);
    load_rows({task_->scalars(inputs.beta).from(range.first), 0}, {1, range.count}, {tokens.beta, 0});
    normalize(tokens.q, range.count, task_->problem->scale, tokens.q_inverse_norm);
    normalize(tokens.k, range.count, 1.0F, tokens.k_inverse_norm);
    activate_gate<kSlopes>(tokens, range.count);
    activate_beta(tokens);
  }

  /// Adds q, k, g and some columns of v.
  void prefetch(TokenRange range, Columns columns, Prefetcher& prefetcher) const {
    const Inputs& inputs = *task_->inputs;
    prefetcher.add(task_->tokens(inputs.q, task_->key_head()).from(range.first), range.count, keys_);
    prefetcher.add(task_->tokens(inputs.k, task_->key_head()).from(range.first), range.count, keys_);
    prefetcher.add(task_->tokens(inputs.g).from(range.first), range.count, keys_);
    prefetcher.add(task_->tokens(inputs.v).from(range.first, columns.first), range.count, columns.count);
  }

  /// Fills the rest of a chunk with tokens that leave the state as it is.
  void pad(Index count, const Tokens& tokens) const {
    const Extent rest{kChunkTokens - count, padded(keys_)};
    fill(tokens.q.from(count), rest, 0.0F);
    fill(tokens.k.from(count), rest, 0.0F);
    fill(tokens.log_decay.from(count), rest, 0.0F);
    fill(tokens.decay.from(count), rest, 1.0F);
  }

 private:
  void normalize(Matrix rows, Index count, float scale, float* inverse_norms) const {
    const Index width = padded(keys_);
    const bool unit = task_->options->normalize_qk;
    for (Index token = 0; token < count; ++token) {
      inverse_norms[token] = unit ? 1.0F / std::sqrt(dot(rows[token], rows[token], width) + kNormEpsilon) : 1.0F;
    }
    for (Index token = 0; token < count; ++token) {
      const Vector factor = splat(inverse_norms[token] * scale);
      for (Index at = 0; at < width; at += kLanes) {
        store(load(rows[token] + at) * factor, rows[token] + at);
      }
    }
  }

  template <bool kSlopes>
  void activate_gate(const Tokens tokens, Index count) const {
    const Gate gate = task_->options->gate;
    const Index width = padded(keys_);
    const Vector rate = splat(rate_);
    const Vector bound = splat(task_->options->lower_bound);
    for (Index at = 0; gate != Gate::precomputed && at < width; at += kLanes) {
      const Vector bias = load(dt_bias_ + at);
      for (Index token = 0; token < count; ++token) {
        const Vector x = load(tokens.log_decay[token] + at) + bias;
        const Sigmoid curve = sigmoid(gate == Gate::bounded ? rate * x : x);
        const Vector log_decay = gate == Gate::bounded
                                     ? bound * curve.value
                                     : hn::Neg(rate) * (hn::Max(x, zero()) + hn::Log1p(Floats(), curve.tail));
        store(log_decay, tokens.log_decay[token] + at);
        if constexpr (kSlopes) {
          const Vector slope = rate * (gate == Gate::bounded ? bound * curve.slope : hn::Neg(curve.value));
          const Vector bounded_slope = hn::IfThenZeroElse(hn::Eq(slope, zero()), slope * x);
          store(slope, tokens.gate_slope[token] + at);
          store(gate == Gate::bounded ? bounded_slope : log_decay, tokens.a_log_slope[token] + at);
        }
      }
    }
    for (Index token = 0; token < count; ++token) {
      for (Index at = 0; at < width; at += kLanes) {
        store(exponential(load(tokens.log_decay[token] + at)), tokens.decay[token] + at);
      }
    }
  }

  void activate_beta(const Tokens& tokens) const {
    const Beta form = task_->options->beta;
    const Vector ceiling = splat(form == Beta::double_sigmoid ? 2.0F : 1.0F);
    for (Index at = 0; at < kChunkTokens; at += kLanes) {
      if (form == Beta::precomputed) {
        store(splat(1.0F), tokens.beta_slope + at);
      } else {
        const Sigmoid curve = sigmoid(load(tokens.beta + at));
        store(ceiling * curve.value, tokens.beta + at);
        store(ceiling * curve.slope, tokens.beta_slope + at);
      }
    }
  }

  const Task* task_;
  const float* dt_bias_;
  Index keys_;
  float rate_ = 1.0F;  ///< exp(a_log)
};

/// Turns the gradient of scale * normalize(x), which is `rows`, into that of x.
inline void undo_normalize(const Task& task, Matrix rows, Index count, float scale, const float* inverse_norms,
                           Matrix gradients) {
  const Index width = padded(task.problem->key_size);
  const bool project = task.options->normalize_qk && scale != 0;
  for (Index token = 0; token < count; ++token) {
    const Vector along = splat(project ? dot(rows[token], gradients[token], width) / scale : 0.0F);
    const Vector factor = splat(inverse_norms[token]);
    for (Index at = 0; at < width; at += kLanes) {
      const Vector scaled = load(gradients[token] + at) * splat(scale);
      store(hn::NegMulAdd(along, load(rows[token] + at), scaled) * factor, gradients[token] + at);
    }
  }
}

/// Turns the gradient of the log decay into that of g, and adds the parameters' shares.
inline void undo_gate(const Tokens tokens, Extent extent, Matrix gradients, ParameterGradients parameters) {
  for (Index at = 0; at < extent.columns; at += kLanes) {
    Vector a_log = zero();
    Vector dt_bias = zero();
    for (Index token = 0; token < extent.rows; ++token) {
      const Vector outer = load(gradients[token] + at);
      const Vector inner = outer * load(tokens.gate_slope[token] + at);
      store(inner, gradients[token] + at);
      dt_bias += inner;
      // A log decay of minus infinity has an infinite slope, and no effect.
      a_log += hn::IfThenZeroElse(hn::Eq(outer, zero()), outer * load(tokens.a_log_slope[token] + at));
    }
    store(load(parameters.a_log + at) + a_log, parameters.a_log + at);
    store(load(parameters.dt_bias + at) + dt_bias, parameters.dt_bias + at);
  }
}

/// Takes a chunk's gradients back through the fused steps, and writes them.
inline void write_token_gradients(const Task& task, TokenRange range, const Tokens& tokens,
                                  const ChunkGradients& gradients, const InputGradients& to,
                                  ParameterGradients parameters) {
  const Extent extent{range.count, task.problem->key_size};
  undo_normalize(task, tokens.q, range.count, task.problem->scale, tokens.q_inverse_norm, gradients.q);
  undo_normalize(task, tokens.k, range.count, 1.0F, tokens.k_inverse_norm, gradients.k);
  if (task.options->gate != Gate::precomputed) {
    undo_gate(tokens, extent, gradients.gate, parameters);
  }
  store_rows(gradients.q, extent, task.tokens(to.q).from(range.first));
  store_rows(gradients.k, extent, task.tokens(to.k).from(range.first));
  store_rows(gradients.gate, extent, task.tokens(to.g).from(range.first));
  const Row beta = task.scalars(to.beta).from(range.first);
  for (Index token = 0; token < range.count; ++token) {
    beta.set(token, gradients.beta[token] * tokens.beta_slope[token]);
  }
}

}  // namespace tercet::kda::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
