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
  DecodingState(const Task& task, const Outputs& outputs, Matrix scratch) : scratch_(scratch), current_(scratch) {
    const TensorView& model = task.inputs->initial_state.present() ? task.inputs->initial_state : outputs.final_state;
    value_first_ = model.strides[2] == 1 && model.strides[3] != 1;
    const Index keys = task.problem->key_size;
    const Index values = task.problem->value_size;
    extent_ = value_first_ ? Extent{values, keys} : Extent{keys, values};

    if (const Rows rows = in_memory_order(task.initial_state()); !rows.present()) {
      fill(scratch, {extent_.rows, padded(extent_.columns)}, 0.0F);
    } else if (is_dense(rows)) {
      current_ = {static_cast<float*>(rows.first.data), rows.stride};
    } else {
      load_rows(rows, extent_, scratch);
    }
  }

  /// Leaves the new state in `destination` too, if that is present.
  void take(Step step, Rows destination) {
    const Rows rows = in_memory_order(destination);
    step.from = current_;
    step.to = is_dense(rows) ? Matrix{static_cast<float*>(rows.first.data), rows.stride} : scratch_;
    if (value_first_) {
      step_value_first(step, extent_);
    } else {
      step_key_first(step, extent_);
    }
    current_ = step.to;
    copy_to(destination);
  }

  void copy_to(Rows destination) const {
    if (destination.present() && destination.first.data != current_.data) {
      store_rows(current_, extent_, in_memory_order(destination));
    }
  }

 private:
  [[nodiscard]] Rows in_memory_order(Rows state) const { return value_first_ ? state.transposed() : state; }

  [[nodiscard]] bool is_dense(Rows rows) const {
    return vector_columns(rows.first, extent_.columns) == extent_.columns;
  }

  bool value_first_ = false;
  Extent extent_{};
  Matrix scratch_;
  Matrix current_;
};

inline void recurrent_forward(const Task& task, const Outputs& outputs, const RecurrentScratch& scratch) {
  const Tokens& tokens = scratch.tokens;
  const TokenReader reader(task, scratch.dt_bias);
  DecodingState state(task, outputs, scratch.state);
  const auto destination_after = [&](Index token) {
    const bool is_final = !task.slots->per_token && token + 1 == task.sequence.length;
    return is_final ? task.final_state(outputs)
                    : task.state(outputs.final_state, task.slots->slot_after(task.number, token));
  };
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
                 destination_after(first + token));
    }
    store_rows(scratch.values, values, task.tokens(outputs.o).from(first));
  }
  if (task.sequence.length == 0) {
    state.copy_to(task.final_state(outputs));
  }
}

}  // namespace tercet::kda::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
