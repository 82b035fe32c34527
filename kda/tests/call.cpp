#include "tests/call.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>

namespace tercet::kda::tests {
namespace {

template <typename T>
T one_of(Random& random, std::initializer_list<T> choices) {
  return choices.begin()[random() % choices.size()];
}

Index between(Random& random, Index low, Index high) {
  return low + static_cast<Index>(random() % static_cast<std::uint64_t>(high - low + 1));
}

void draw_inputs(Call& call) {
  const Options& options = call.spec.options;
  const auto draw = [&call](Tensor& tensor, double mean, double deviation) {
    tensor.assign(normal_values(tensor.size(), call.random, mean, deviation));
  };
  const double key_deviation = options.normalize_qk ? 1 : 0.6 / std::sqrt(call.spec.key_size);
  draw(call.input[kQ], 0, 1);
  draw(call.input[kK], 0, key_deviation);
  draw(call.input[kV], 0, 1);
  options.gate == Gate::precomputed ? draw(call.input[kG], -0.05, 0.01) : draw(call.input[kG], -3, 2);
  options.beta == Beta::precomputed ? draw(call.input[kBeta], 0.5, 0.1) : draw(call.input[kBeta], 0, 1);
  draw(call.input[kALog], 0.2, 0.3);
  draw(call.input[kDtBias], 0, 0.5);
  draw(call.input[kInitialState], 0, 0.3);
  draw(call.o_gradient, 0, 1);
  draw(call.final_state_gradient, 0, 0.3);
}

}  // namespace

Case random_case(std::uint64_t seed) {
  Random random(seed);
  const auto coin = [&random] { return random() % 2 == 0; };
  Case spec;
  spec.seed = seed;
  spec.tokens = one_of<Index>(random, {1, 16, between(random, 2, 40), between(random, 41, 100)});
  spec.key_heads = between(random, 1, 2);
  spec.value_heads = spec.key_heads * one_of<Index>(random, {1, 1, 2, 3});
  spec.key_size = one_of<Index>(random, {16, 32, between(random, 2, 70)});
  spec.value_size = one_of<Index>(random, {16, 64, between(random, 1, 70)});
  if (coin()) {
    spec.batch = between(random, 1, 2);
  } else {
    spec.cu_seqlens = {0, static_cast<double>(spec.tokens)};
    for (Index cuts = between(random, 0, 4); cuts > 0; --cuts) {
      spec.cu_seqlens.push_back(coin() ? spec.cu_seqlens.back() : static_cast<double>(between(random, 0, spec.tokens)));
    }
    std::ranges::sort(spec.cu_seqlens);
  }
  spec.options.scale = coin() ? std::optional(-0.7F) : std::nullopt;
  spec.options.gate = one_of(random, {Gate::precomputed, Gate::softplus, Gate::bounded});
  spec.options.lower_bound = one_of(random, {-5.0F, -0.5F});
  spec.options.beta = one_of(random, {Beta::precomputed, Beta::sigmoid, Beta::double_sigmoid});
  spec.options.normalize_qk = coin();
  if (random() % 3 == 0) {
    spec.dtype = DType::bfloat16;
    spec.gate_dtype = one_of(random, {DType::float32, DType::bfloat16});
    spec.small_dtype = one_of(random, {DType::float32, DType::bfloat16, DType::float16});
  }
  spec.boundary_dtype = one_of(random, {DType::int32, DType::int64});
  spec.layout = one_of(random, {Layout::contiguous, Layout::scattered});
  spec.state_layout = one_of(random, {Layout::contiguous, Layout::last_two_swapped, Layout::scattered});
  spec.has_parameters = coin();
  spec.has_initial_state = coin();
  spec.has_final_state = coin();
  spec.state_interval = one_of(random, {32, 64});
  spec.intermediate_states = between(random, 0, 4);
  return spec;
}

Call::Call(const Case& description) : spec(description), random(description.seed) {
  const Shape keys = {spec.batch, spec.tokens, spec.key_heads, spec.key_size};
  const Shape values = {spec.batch, spec.tokens, spec.value_heads, spec.value_size};
  const Shape states = {spec.sequences(), spec.value_heads, spec.key_size, spec.value_size};
  const auto make = [this](const Shape& shape, DType dtype) { return Tensor(shape, dtype, spec.layout, random); };
  const auto make_state = [&](bool present) {
    return present ? Tensor(states, DType::float32, spec.state_layout, random) : Tensor();
  };

  for (auto* tensors : {&input, &gradient}) {
    *tensors = {make(keys, spec.dtype),
                make(keys, spec.dtype),
                make(values, spec.dtype),
                make({spec.batch, spec.tokens, spec.value_heads, spec.key_size}, spec.gate_dtype),
                make({spec.batch, spec.tokens, spec.value_heads}, spec.small_dtype),
                spec.has_parameters ? make({spec.value_heads}, spec.small_dtype) : Tensor(),
                spec.has_parameters ? make({spec.value_heads * spec.key_size}, spec.small_dtype) : Tensor(),
                make_state(spec.has_initial_state)};
  }
  o = make(values, spec.dtype);
  o_gradient = make(values, spec.dtype);
  final_state = make_state(spec.has_final_state);
  final_state_gradient = make_state(spec.has_final_state);
  if (spec.intermediate_states > 0) {
    intermediate_states = Tensor({spec.intermediate_states, spec.value_heads, spec.key_size, spec.value_size},
                                 spec.dtype, spec.state_layout, random);
  }
  if (!spec.cu_seqlens.empty()) {
    cu_seqlens = make({spec.sequences() + 1}, spec.boundary_dtype);
    cu_seqlens.assign(spec.cu_seqlens);
  }
  draw_inputs(*this);
}

Inputs Call::inputs() const {
  return {input[kQ].view(),    input[kK].view(),    input[kV].view(),      input[kG].view(),
          input[kBeta].view(), input[kALog].view(), input[kDtBias].view(), input[kInitialState].view(),
          cu_seqlens.view()};
}

Outputs Call::outputs() const {
  return {o.view(), final_state.view(), intermediate_states.view(), spec.state_interval};
}

OutputGradients Call::output_gradients() const { return {o_gradient.view(), final_state_gradient.view()}; }

InputGradients Call::input_gradients() const {
  return {gradient[kQ].view(),    gradient[kK].view(),    gradient[kV].view(),      gradient[kG].view(),
          gradient[kBeta].view(), gradient[kALog].view(), gradient[kDtBias].view(), gradient[kInitialState].view()};
}

void Call::chunk_forward(int threads) const {
  Scratch scratch(cpu::chunk_forward_workspace_bytes(inputs(), spec.options, threads));
  cpu::chunk_forward(inputs(), spec.options, outputs(), scratch.workspace(), threads);
}

void Call::chunk_backward(int threads) const {
  Scratch scratch(cpu::chunk_backward_workspace_bytes(inputs(), spec.options, threads));
  cpu::chunk_backward(inputs(), spec.options, output_gradients(), input_gradients(), scratch.workspace(), threads);
}

void Call::recurrent_forward(int threads) const {
  Scratch scratch(cpu::recurrent_forward_workspace_bytes(inputs(), spec.options, threads));
  Outputs decoded = outputs();
  decoded.intermediate_states = {};
  cpu::recurrent_forward(inputs(), spec.options, decoded, scratch.workspace(), threads);
}

std::vector<Values> Call::all_results(int threads) const {
  chunk_forward(threads);
  std::vector<Values> results = {o.values(), final_state.values(), intermediate_states.values()};
  recurrent_forward(threads);
  results.insert(results.end(), {o.values(), final_state.values()});
  chunk_backward(threads);
  for (const Tensor& tensor : gradient) {
    results.push_back(tensor.values());
  }
  return results;
}

}  // namespace tercet::kda::tests
