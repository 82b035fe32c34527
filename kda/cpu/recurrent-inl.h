// Decoding of one task. It follows the state's layout, and works in the caller's memory where it can.

#if defined(TERCET_KDA_CPU_RECURRENT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TERCET_KDA_CPU_RECURRENT_INL_H
#undef TERCET_KDA_CPU_RECURRENT_INL_H
#else
#define TERCET_KDA_CPU_RECURRENT_INL_H
#endif

#include <array>

#include "cpu/kernels.h"
#include "cpu/tokens-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tercet::kda::cpu::HWY_NAMESPACE {

/// One token's work. The state moves from `from` to `to`, which may be the same.
struct Step {
  const float* q;
  const float* k;
  const float* decay;
  StateDecay split_decay;
  float beta;
  float* values;  ///< v, replaced by o
  Matrix from;
  Matrix to;
};

/// A step on kWidth vectors of columns of a [K, V] state.
template <Index kWidth>
HWY_INLINE void step_columns(const Step step, Index keys, Index first) {
  std::array<Vector, kWidth> updates;
  std::array<Vector, kWidth> outputs;
  for (Index part = 0; part < kWidth; ++part) {
    updates[part] = outputs[part] = zero();
  }
  for (Index row = 0; row < keys; ++row) {
    const Vector key = splat(step.k[row] * step.decay[row]);
    TERCET_UNROLL(4)
    for (Index part = 0; part < kWidth; ++part) {
      updates[part] = hn::MulAdd(key, load(step.from[row] + first + (part * kLanes)), updates[part]);
    }
  }
  for (Index part = 0; part < kWidth; ++part) {
    updates[part] = (load(step.values + first + (part * kLanes)) - updates[part]) * splat(step.beta);
  }
  for (Index row = 0; row < keys; ++row) {
    const Vector high = splat(step.split_decay.high[row]);
    const Vector low = splat(step.split_decay.low[row]);
    const Vector key = splat(step.k[row]);
    const Vector query = splat(step.q[row]);
    TERCET_UNROLL(4)
    for (Index part = 0; part < kWidth; ++part) {
      const Index at = first + (part * kLanes);
      const Vector state = decay_and_add(load(step.from[row] + at), high, low, key * updates[part]);
      store(state, step.to[row] + at);
      outputs[part] = hn::MulAdd(query, state, outputs[part]);
    }
  }
  for (Index part = 0; part < kWidth; ++part) {
    store(outputs[part], step.values + first + (part * kLanes));
  }
}

inline void step_key_first(const Step& step, Extent state) {
  Index at = 0;
  for (; at + (4 * kLanes) <= state.columns; at += 4 * kLanes) {
    step_columns<4>(step, state.rows, at);
  }
  for (; at < state.columns; at += kLanes) {
    step_columns<1>(step, state.rows, at);
  }
}

/// A step on a [V, K] state.
inline void step_value_first(const Step step, Extent state) {
  for (Index row = 0; row < state.rows; ++row) {
    const float* from = step.from[row];
    Vector recalled = zero();
    for (Index at = 0; at < state.columns; at += kLanes) {
      recalled = hn::MulAdd(load(step.k + at) * load(step.decay + at), load(from + at), recalled);
    }
    const Vector update = splat((step.values[row] - sum_lanes(recalled)) * step.beta);
    Vector output = zero();
    for (Index at = 0; at < state.columns; at += kLanes) {
      const Vector next = decay_and_add(load(from + at), load(step.split_decay.high + at),
                                        load(step.split_decay.low + at), load(step.k + at) * update);
      store(next, step.to[row] + at);
      output = hn::MulAdd(load(step.q + at), next, output);
    }
    step.values[row] = sum_lanes(output);
  }
}

/// Where a task's state is, in the order of its memory, from the first step to the last.
class DecodingState {
 public:
  DecodingState(const Task& task, const TensorView& final_state, Matrix scratch) : current_(scratch), next_(scratch) {
    const TensorView& initial_state = task.inputs->initial_state;
    const TensorView& model = initial_state.present() ? initial_state : final_state;
    value_first_ = model.strides[2] == 1 && model.strides[3] != 1;
    const Index keys = task.problem->key_size;
    const Index values = task.problem->value_size;
    extent_ = value_first_ ? Extent{values, keys} : Extent{keys, values};

    if (!initial_state.present()) {
      fill(scratch, {extent_.rows, padded(extent_.columns)}, 0.0F);
    } else if (const Rows rows = rows_of(task, initial_state); is_dense(rows)) {
      current_ = {static_cast<float*>(rows.first.data), rows.stride};
    } else {
      load_rows(rows, extent_, scratch);
    }
    if (final_state.present()) {
      final_ = rows_of(task, final_state);
    }
  }

  void take(Step step, bool last) {
    if (last && is_dense(final_)) {
      next_ = {static_cast<float*>(final_.first.data), final_.stride};
    }
    step.from = current_;
    step.to = next_;
    if (value_first_) {
      step_value_first(step, extent_);
    } else {
      step_key_first(step, extent_);
    }
    current_ = next_;
  }

  void finish() const {
    const bool written = current_.data == final_.first.data;
    if (final_.first.data != nullptr && !written) {
      store_rows(current_, extent_, final_);
    }
  }

 private:
  [[nodiscard]] Rows rows_of(const Task& task, const TensorView& view) const {
    return value_first_ ? task.state(view).transposed() : task.state(view);
  }

  [[nodiscard]] bool is_dense(Rows rows) const {
    return vector_columns(rows.first, extent_.columns) == extent_.columns;
  }

  bool value_first_ = false;
  Extent extent_{};
  Matrix current_;
  Matrix next_;
  Rows final_;
};

inline void recurrent_forward(const Task& task, const Outputs& outputs, const RecurrentScratch& scratch) {
  const Tokens& tokens = scratch.tokens;
  const TokenReader reader(task, scratch.dt_bias);
  DecodingState state(task, outputs.final_state, scratch.state);
  for (Index first = 0; first < task.sequence.length; first += kChunkTokens) {
    const TokenRange range = chunk_at(task, first);
    const Extent values{range.count, task.problem->value_size};
    reader.read<false>(range, tokens);
    load_rows(task.tokens(task.inputs->v).from(first), values, scratch.values);
    for (Index token = 0; token < range.count; ++token) {
      for (Index at = 0; at < task.problem->key_size; at += kLanes) {
        store_decay(load(tokens.log_decay[token] + at), load(tokens.decay[token] + at), scratch.decay, at);
      }
      state.take({.q = tokens.q[token],
                  .k = tokens.k[token],
                  .decay = tokens.decay[token],
                  .split_decay = scratch.decay,
                  .beta = tokens.beta[token],
                  .values = scratch.values[token],
                  .from = {},
                  .to = {}},
                 first + token + 1 == task.sequence.length);
    }
    store_rows(scratch.values, values, task.tokens(outputs.o).from(first));
  }
  state.finish();
}

}  // namespace tercet::kda::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
