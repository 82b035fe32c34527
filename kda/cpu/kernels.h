#pragma once

#include <span>

#include "cpu/elements.h"
#include "cpu/scratch.h"
#include "problem.h"
#include "slot_table.h"

// The vector kernels, compiled once per instruction set. Each runs one task on one thread.

namespace tercet::kda::cpu {

struct Sequence {
  Index batch = 0;
  Index first_token = 0;
  Index length = 0;
  Index first_intermediate_state = 0;
};

/// One value head of one sequence.
struct Task {
  const Problem* problem = nullptr;
  const Inputs* inputs = nullptr;
  const Options* options = nullptr;
  const SlotTable* slots = nullptr;
  Sequence sequence;
  Index number = 0;  ///< the sequence's, in the batch
  Index head = 0;

  [[nodiscard]] Index key_head() const { return head / (problem->value_heads / problem->key_heads); }

  [[nodiscard]] Rows tokens(const TensorView& view, Index view_head) const {
    return tokens_of(view, sequence.batch, sequence.first_token, view_head);
  }
  [[nodiscard]] Rows tokens(const TensorView& view) const { return tokens(view, head); }
  [[nodiscard]] Row scalars(const TensorView& view) const {
    return scalars_of(view, sequence.batch, sequence.first_token, head);
  }

  /// Its data is null if the view is absent or the slot is none.
  [[nodiscard]] Rows state(const TensorView& view, Index slot) const {
    return view.present() && slot != kNoSlot ? state_of(view, slot, head) : Rows{};
  }
  [[nodiscard]] Rows initial_state() const { return state(inputs->initial_state, slots->initial_slot(number)); }
  [[nodiscard]] Rows final_state(const Outputs& outputs) const {
    return state(outputs.final_state, slots->final_slot(number, sequence.length == 0));
  }
};

/// Some of V's channels, which do not depend on the others.
struct Columns {
  Index first = 0;
  Index count = 0;
};

/// One task's share of the parameters' gradients, each [K].
struct ParameterGradients {
  float* a_log = nullptr;
  float* dt_bias = nullptr;
};

struct Kernels {
  const char* target;
  void (*chunk_forward)(const Task&, Columns, const Outputs&, const ForwardScratch&);
  /// The gradients of q and k have a head for each value head.
  void (*chunk_backward)(const Task&, const OutputGradients&, const InputGradients&, ParameterGradients,
                         const BackwardScratch&);
  void (*recurrent_forward)(const Task&, const Outputs&, const RecurrentScratch&);
  /// Writes the sum of `count` rows of `size` floats, which it may change.
  void (*sum_rows)(Matrix rows, Index count, Index size, Row sum);
};

/// The kernels that this machine can run, fastest first.
std::span<const Kernels> supported_kernels();

const Kernels& active_kernels();

/// For tests: makes later calls use one of supported_kernels().
void activate(const Kernels& kernels);

}  // namespace tercet::kda::cpu
