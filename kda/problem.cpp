#include "problem.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

namespace tercet::kda {
namespace {

using Shape = std::initializer_list<std::int64_t>;

std::string shape_text(std::span<const std::int64_t> shape) {
  std::string text = "[";
  for (const std::int64_t size : shape) {
    text += (text.size() > 1 ? ", " : "") + std::to_string(size);
  }
  return text + "]";
}

/// A view with the name that its user knows it by.
class Argument {
 public:
  Argument(std::string_view name, const TensorView& view) : name_(name), view_(&view) {}

  /// `layout` names the dimensions, as in "[B, T, HV]".
  void expect_rank(std::string_view layout, std::size_t rank) const {
    if (std::cmp_not_equal(view_->rank, rank)) {
      refuse(name_, "have shape " + std::string(layout), found_shape());
    }
    const auto sizes = shape();
    if (std::ranges::any_of(sizes, [](std::int64_t size) { return size < 0; })) {
      refuse(name_, "have no negative size", found_shape());
    }
    if (view_->data == nullptr && !empty()) {
      refuse(name_, "point to memory", "a null pointer");
    }
  }

  void expect_shape(std::string_view layout, Shape expected) const {
    const auto sizes = shape();
    if (!std::ranges::equal(sizes, expected)) {
      refuse(name_, "have shape " + std::string(layout) + " = " + shape_text({expected.begin(), expected.size()}),
             found_shape());
    }
    expect_rank(layout, expected.size());
  }

  /// The size of a dimension that counts heads or channels.
  [[nodiscard]] int positive_size(std::string_view symbol, std::size_t dimension) const {
    const std::int64_t size = shape()[dimension];
    if (size < 1 || size > std::numeric_limits<int>::max()) {
      refuse(name_, "have " + std::string(symbol) + " from 1 to 2^31 - 1", "shape " + found_shape());
    }
    return static_cast<int>(size);
  }

  void expect_type(DType type, std::string_view reason = "") const {
    if (view_->dtype != type) {
      refuse(name_, "be " + std::string(name_of(type)) + std::string(reason), name_of(view_->dtype));
    }
  }

  void expect_float() const {
    if (view_->dtype != DType::float32 && view_->dtype != DType::bfloat16 && view_->dtype != DType::float16) {
      refuse(name_, "be float32, bfloat16 or float16", name_of(view_->dtype));
    }
  }

  void expect_integer() const {
    if (view_->dtype != DType::int32 && view_->dtype != DType::int64) {
      refuse(name_, "be int32 or int64", name_of(view_->dtype));
    }
  }

  /// Threads would race on the shared elements of a broadcast output.
  void expect_writable() const {
    const auto sizes = shape();
    const std::span strides(view_->strides.data(), sizes.size());
    for (std::size_t dimension = 0; dimension < sizes.size(); ++dimension) {
      if (sizes[dimension] > 1 && strides[dimension] == 0 && !empty()) {
        refuse(name_, "have no stride of 0, since it is written", "strides " + shape_text(strides));
      }
    }
  }

 private:
  [[nodiscard]] std::span<const std::int64_t> shape() const {
    return {view_->shape.data(), static_cast<std::size_t>(std::clamp(view_->rank, 0, TensorView::kMaxRank))};
  }

  [[nodiscard]] bool empty() const {
    const auto sizes = shape();
    return std::ranges::find(sizes, 0) != sizes.end();
  }

  [[nodiscard]] std::string found_shape() const {
    if (view_->rank > TensorView::kMaxRank) {
      return std::to_string(view_->rank) + " dimensions";
    }
    return view_->present() ? shape_text(shape()) : "none";
  }

  std::string_view name_;
  const TensorView* view_;
};

void expect_keys(const Problem& problem, const Argument& argument, DType type) {
  argument.expect_shape("[B, T, H, K]", {problem.batch, problem.tokens, problem.key_heads, problem.key_size});
  argument.expect_type(type, ", like q");
}

void expect_values(const Problem& problem, const Argument& argument, DType type) {
  argument.expect_shape("[B, T, HV, V]", {problem.batch, problem.tokens, problem.value_heads, problem.value_size});
  argument.expect_type(type, ", like q");
}

void expect_gate_shape(const Problem& problem, const Argument& argument) {
  argument.expect_shape("[B, T, HV, K]", {problem.batch, problem.tokens, problem.value_heads, problem.key_size});
}

void expect_beta(const Problem& problem, const Argument& argument) {
  argument.expect_shape("[B, T, HV]", {problem.batch, problem.tokens, problem.value_heads});
  argument.expect_float();
}

void expect_a_log(const Problem& problem, const Argument& argument) {
  argument.expect_shape("[HV]", {problem.value_heads});
  argument.expect_float();
}

void expect_dt_bias(const Problem& problem, const Argument& argument) {
  argument.expect_shape("[HV * K]", {std::int64_t{problem.value_heads} * problem.key_size});
  argument.expect_float();
}

void expect_state(const Problem& problem, const Argument& argument) {
  argument.expect_shape("[N, HV, K, V]", {problem.states, problem.value_heads, problem.key_size, problem.value_size});
  argument.expect_type(DType::float32);
}

std::int64_t count_sequences(const Inputs& inputs) {
  const std::int64_t batch = inputs.q.shape[0];
  const TensorView& boundaries = inputs.cu_seqlens;
  if (!boundaries.present()) {
    return batch;
  }
  Argument("cu_seqlens", boundaries).expect_rank("[N + 1]", 1);
  if (boundaries.shape[0] < 1) {
    refuse("cu_seqlens", "have shape [N + 1], with at least one boundary", "[0]");
  }
  Argument("cu_seqlens", boundaries).expect_integer();
  if (batch != 1) {
    refuse("cu_seqlens", "come with a batch size of 1 (pack the sequences along T)", "B = " + std::to_string(batch));
  }
  return boundaries.shape[0] - 1;
}

Problem measure(const Inputs& inputs, const Options& options) {
  const Argument q("q", inputs.q);
  const Argument v("v", inputs.v);
  q.expect_rank("[B, T, H, K]", 4);
  q.expect_float();
  v.expect_rank("[B, T, HV, V]", 4);

  Problem problem;
  problem.batch = inputs.q.shape[0];
  problem.tokens = inputs.q.shape[1];
  problem.sequences = count_sequences(inputs);
  problem.states = problem.sequences;
  if (inputs.slots.own.present()) {
    const Argument pool("initial_state (the pool)", inputs.initial_state);
    pool.expect_rank("[S, HV, K, V]", 4);
    problem.states = pool.positive_size("S", 0);
  }
  problem.key_heads = q.positive_size("H", 2);
  problem.key_size = q.positive_size("K", 3);
  problem.value_heads = v.positive_size("HV", 2);
  problem.value_size = v.positive_size("V", 3);
  problem.scale = options.scale.value_or(static_cast<float>(1.0 / std::sqrt(problem.key_size)));
  return problem;
}

void check_options(const Problem& problem, const Options& options) {
  if (!std::isfinite(problem.scale)) {
    refuse("scale", "be finite", std::to_string(problem.scale));
  }
  if (options.gate == Gate::bounded && (!std::isfinite(options.lower_bound) || options.lower_bound >= 0)) {
    refuse("lower_bound", "be negative and finite", std::to_string(options.lower_bound));
  }
}

/// Checks [N] or [N, M] indices, if there are any.
void check_indices(const Problem& problem, std::string_view name, const TensorView& view, bool has_columns) {
  if (!view.present()) {
    return;
  }
  const Argument indices(name, view);
  if (has_columns) {
    indices.expect_rank("[N, M]", 2);
    indices.expect_shape("[N, M]", {problem.sequences, indices.positive_size("M", 1)});
  } else {
    indices.expect_shape("[N]", {problem.sequences});
  }
  indices.expect_integer();
}

void check_slots(const Problem& problem, const Slots& slots) {
  if (!slots.own.present() &&
      (slots.accepted_tokens.present() || slots.initial.present() || slots.save_slots.present())) {
    refuse("slots", "be given, since other indices into a pool are", "none");
  }
  check_indices(problem, "slots", slots.own, slots.own.rank > 1);
  check_indices(problem, "num_accepted_tokens", slots.accepted_tokens, false);
  check_indices(problem, "initial_slots", slots.initial, false);
  check_indices(problem, "save_slots", slots.save_slots, true);
  check_indices(problem, "save_positions", slots.save_positions, true);
  if (slots.save_slots.present()) {
    Argument("save_positions", slots.save_positions)
        .expect_shape("of save_slots", {problem.sequences, slots.save_slots.shape[1]});
  } else if (slots.save_positions.present()) {
    refuse("save_slots", "be given, since save_positions is", "none");
  }
}

void check_kind_of_outputs(const Inputs& inputs, const Outputs& outputs, bool recurrent) {
  const Slots& slots = inputs.slots;
  if (recurrent && outputs.intermediate_states.present()) {
    refuse("intermediate_states", "be absent, since only chunk_forward writes them", "a tensor");
  }
  if (recurrent && slots.save_slots.present()) {
    refuse("save_slots", "be absent, since only chunk_forward writes them", "a tensor");
  }
  if (!recurrent && slots.own.rank > 1) {
    refuse("slots", "have shape [N], since only recurrent_forward keeps each token's state", "two dimensions");
  }
  if (slots.own.present() && !outputs.final_state.present()) {
    refuse("final_state", "be a pool, since slots are given", "none");
  }
  if (slots.own.present() && outputs.intermediate_states.present()) {
    refuse("intermediate_states", "be absent, since slots are given (use save_slots)", "a tensor");
  }
}

/// Checks the gradient of an optional parameter, which has the parameter's type if there is one.
void check_parameter_gradient(const Argument& gradient, const TensorView& parameter) {
  if (parameter.present()) {
    gradient.expect_type(parameter.dtype, ", like its input");
  }
  gradient.expect_writable();
}

}  // namespace

std::string_view name_of(DType type) {
  switch (type) {
    case DType::float16:
      return "float16";
    case DType::bfloat16:
      return "bfloat16";
    case DType::float32:
      return "float32";
    case DType::int32:
      return "int32";
    case DType::int64:
      return "int64";
  }
  return "an unknown type";
}

void refuse(std::string_view argument, std::string_view expected, std::string_view found) {
  throw std::invalid_argument(std::string(argument) + " must " + std::string(expected) + "; found " +
                              std::string(found));
}

Problem check_inputs(const Inputs& inputs, const Options& options) {
  const Problem problem = measure(inputs, options);
  const DType type = inputs.q.dtype;
  expect_keys(problem, {"k", inputs.k}, type);
  expect_values(problem, {"v", inputs.v}, type);
  if (problem.value_heads % problem.key_heads != 0) {
    refuse("v", "have a number of heads that is a multiple of q's " + std::to_string(problem.key_heads),
           std::to_string(problem.value_heads));
  }

  const Argument g("g", inputs.g);
  expect_gate_shape(problem, g);
  if (inputs.g.dtype != type) {
    g.expect_type(DType::float32, " or of q's type");
  }
  expect_beta(problem, {"beta", inputs.beta});
  if (inputs.a_log.present()) {
    expect_a_log(problem, {"A_log", inputs.a_log});
  }
  if (inputs.dt_bias.present()) {
    expect_dt_bias(problem, {"dt_bias", inputs.dt_bias});
  }
  if (inputs.initial_state.present()) {
    expect_state(problem, {"initial_state", inputs.initial_state});
  }
  check_slots(problem, inputs.slots);
  check_options(problem, options);
  return problem;
}

void check_outputs(const Problem& problem, const Inputs& inputs, const Outputs& outputs, bool recurrent) {
  check_kind_of_outputs(inputs, outputs, recurrent);
  const Argument o("o", outputs.o);
  expect_values(problem, o, inputs.q.dtype);
  o.expect_writable();
  if (outputs.final_state.present()) {
    const Argument state("final_state", outputs.final_state);
    expect_state(problem, state);
    state.expect_writable();
  }
  if (outputs.intermediate_states.present()) {
    const Argument states("intermediate_states", outputs.intermediate_states);
    states.expect_shape("[C, HV, K, V]", {outputs.intermediate_states.shape[0], problem.value_heads, problem.key_size,
                                          problem.value_size});
    states.expect_type(inputs.q.dtype, ", like q");
    states.expect_writable();
    if (outputs.state_interval != 32 && outputs.state_interval != 64) {
      refuse("state_interval (chunk_size)", "be 32 or 64", std::to_string(outputs.state_interval));
    }
  }
}

void check_gradients(const Problem& problem, const Inputs& inputs, const OutputGradients& output_gradients,
                     const InputGradients& input_gradients) {
  if (inputs.slots.own.present()) {
    refuse("slots", "be absent, since a pool has no gradient", "a tensor");
  }
  const DType type = inputs.q.dtype;
  expect_values(problem, {"the gradient of o", output_gradients.o}, type);
  if (output_gradients.final_state.present()) {
    expect_state(problem, {"the gradient of final_state", output_gradients.final_state});
  }

  const Argument q("the gradient of q", input_gradients.q);
  const Argument k("the gradient of k", input_gradients.k);
  const Argument v("the gradient of v", input_gradients.v);
  const Argument g("the gradient of g", input_gradients.g);
  const Argument beta("the gradient of beta", input_gradients.beta);
  expect_keys(problem, q, type);
  expect_keys(problem, k, type);
  expect_values(problem, v, type);
  expect_gate_shape(problem, g);
  g.expect_type(inputs.g.dtype, ", like g");
  expect_beta(problem, beta);
  beta.expect_type(inputs.beta.dtype, ", like beta");
  for (const Argument& gradient : {q, k, v, g, beta}) {
    gradient.expect_writable();
  }

  if (input_gradients.a_log.present()) {
    const Argument a_log("the gradient of A_log", input_gradients.a_log);
    expect_a_log(problem, a_log);
    check_parameter_gradient(a_log, inputs.a_log);
  }
  if (input_gradients.dt_bias.present()) {
    const Argument dt_bias("the gradient of dt_bias", input_gradients.dt_bias);
    expect_dt_bias(problem, dt_bias);
    check_parameter_gradient(dt_bias, inputs.dt_bias);
  }
  if (input_gradients.initial_state.present()) {
    const Argument state("the gradient of initial_state", input_gradients.initial_state);
    expect_state(problem, state);
    state.expect_writable();
  }
}

void check_workspace(Workspace workspace, std::size_t needed_bytes) {
  if (needed_bytes == 0) {
    return;
  }
  if (workspace.bytes < needed_bytes) {
    refuse("workspace", "hold at least " + std::to_string(needed_bytes) + " bytes", std::to_string(workspace.bytes));
  }
  if (workspace.data == nullptr) {
    refuse("workspace", "point to memory", "a null pointer");
  }
  const std::size_t misalignment = reinterpret_cast<std::uintptr_t>(workspace.data) % Workspace::kAlignment;
  if (misalignment != 0) {
    refuse("workspace", "be aligned to " + std::to_string(Workspace::kAlignment) + " bytes",
           "an address " + std::to_string(misalignment) + " past that");
  }
}

}  // namespace tercet::kda
