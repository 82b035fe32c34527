#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>
#include <string>

#include "tests/call.h"

namespace tercet::kda::tests {
namespace {

/// A valid call's arguments, for a test to spoil.
struct Arguments {
  Inputs inputs;
  Options options;
  Outputs outputs;
  OutputGradients from;
  InputGradients to;
  Workspace workspace;
  int threads = 1;
};

using Entry = void (*)(const Arguments&);

void forward(const Arguments& a) { cpu::chunk_forward(a.inputs, a.options, a.outputs, a.workspace, a.threads); }
void decode(const Arguments& a) { cpu::recurrent_forward(a.inputs, a.options, a.outputs, a.workspace, a.threads); }
void backward(const Arguments& a) { cpu::chunk_backward(a.inputs, a.options, a.from, a.to, a.workspace, a.threads); }

struct Fault {
  const char* message;
  void (*spoil)(Arguments&);
};

Case valid_case() {
  return {.tokens = 10, .key_heads = 2, .value_heads = 4, .key_size = 8, .value_size = 6, .cu_seqlens = {0, 4, 10}};
}

/// The error's message. A refused call must have written nothing.
std::string refusal(Entry entry, const Case& spec, void (*spoil)(Arguments&)) {
  const Call call(spec);
  Scratch scratch(std::size_t{1} << 20U);
  Arguments arguments{call.inputs(),           spec.options,           call.outputs(),
                      call.output_gradients(), call.input_gradients(), scratch.workspace()};
  spoil(arguments);
  try {
    entry(arguments);
  } catch (const std::invalid_argument& error) {
    EXPECT_TRUE(std::isnan(call.o.values().front()) && std::isnan(call.gradient[kV].values().front()));
    return error.what();
  }
  return "accepted";
}

void expect_refusals(std::initializer_list<Entry> entries, std::initializer_list<Fault> faults,
                     const Case& spec = valid_case()) {
  for (const Entry entry : entries) {
    for (const Fault& fault : faults) {
      EXPECT_EQ(refusal(entry, spec, fault.spoil), fault.message);
    }
  }
}

void expect_case_refused(const Case& spec, const char* message) {
  expect_refusals({forward, decode, backward}, {{message, [](Arguments&) {}}}, spec);
}

TEST(Arguments, Inputs) {
  expect_refusals(
      {forward, decode, backward},
      {
          {"accepted", [](Arguments&) {}},
          {"q must have shape [B, T, H, K]; found none", [](Arguments& a) { a.inputs.q = {}; }},
          {"q must have shape [B, T, H, K]; found [1, 10, 2]", [](Arguments& a) { a.inputs.q.rank = 3; }},
          {"q must have shape [B, T, H, K]; found 9 dimensions", [](Arguments& a) { a.inputs.q.rank = 9; }},
          {"q must have no negative size; found [1, -1, 2, 8]", [](Arguments& a) { a.inputs.q.shape[1] = -1; }},
          {"q must have H from 1 to 2^31 - 1; found shape [1, 10, 0, 8]",
           [](Arguments& a) { a.inputs.q.shape[2] = 0; }},
          {"q must be float32, bfloat16 or float16; found int32",
           [](Arguments& a) { a.inputs.q.dtype = DType::int32; }},
          {"k must have shape [B, T, H, K] = [1, 10, 2, 8]; found [1, 9, 2, 8]",
           [](Arguments& a) { a.inputs.k.shape[1] = 9; }},
          {"k must point to memory; found a null pointer", [](Arguments& a) { a.inputs.k.data = nullptr; }},
          {"v must be float32, like q; found bfloat16", [](Arguments& a) { a.inputs.v.dtype = DType::bfloat16; }},
          {"v must have a number of heads that is a multiple of q's 2; found 3",
           [](Arguments& a) { a.inputs.v.shape[2] = 3; }},
          {"g must have shape [B, T, HV, K] = [1, 10, 4, 8]; found [1, 10, 2, 8]",
           [](Arguments& a) { a.inputs.g = a.inputs.k; }},
          {"g must be float32 or of q's type; found float16", [](Arguments& a) { a.inputs.g.dtype = DType::float16; }},
          {"beta must have shape [B, T, HV] = [1, 10, 4]; found [1, 10, 4, 6]",
           [](Arguments& a) { a.inputs.beta = a.inputs.v; }},
          {"A_log must have shape [HV] = [4]; found [32]", [](Arguments& a) { a.inputs.a_log = a.inputs.dt_bias; }},
          {"dt_bias must have shape [HV * K] = [32]; found [4]",
           [](Arguments& a) { a.inputs.dt_bias = a.inputs.a_log; }},
          {"initial_state must have shape [N, HV, K, V] = [2, 4, 8, 6]; found [1, 4, 8, 6]",
           [](Arguments& a) { a.inputs.initial_state.shape[0] = 1; }},
          {"initial_state must be float32; found bfloat16",
           [](Arguments& a) { a.inputs.initial_state.dtype = DType::bfloat16; }},
          {"cu_seqlens must be int32 or int64; found float32",
           [](Arguments& a) { a.inputs.cu_seqlens.dtype = DType::float32; }},
          {"cu_seqlens must have shape [N + 1], with at least one boundary; found [0]",
           [](Arguments& a) { a.inputs.cu_seqlens.shape[0] = 0; }},
          {"scale must be finite; found inf",
           [](Arguments& a) { a.options.scale = std::numeric_limits<float>::infinity(); }},
          {"lower_bound must be negative and finite; found 0.000000", [](Arguments& a) { a.options.lower_bound = 0; }},
          {"threads must be at least 1; found 0", [](Arguments& a) { a.threads = 0; }},
      });
}

TEST(Arguments, LimitsOfTheCpu) {
  expect_case_refused({.dtype = DType::float16}, "q must be float32 or bfloat16 on the CPU; found float16");
  expect_case_refused({.key_size = 257}, "q must have a head size of at most 256; found K = 257");
  expect_case_refused({.value_size = 257}, "v must have a head size of at most 256; found V = 257");
}

TEST(Arguments, Boundaries) {
  expect_case_refused({.cu_seqlens = {1, 40}}, "cu_seqlens must start at 0; found 1");
  expect_case_refused({.cu_seqlens = {0, 50, 40}}, "cu_seqlens must never decrease; found 40 after 50, at index 2");
  expect_case_refused({.cu_seqlens = {0, 39}}, "cu_seqlens must end at T = 40; found 39");
  expect_case_refused({.cu_seqlens = {0, 0x1p32 + 40}, .boundary_dtype = DType::int64},
                      "cu_seqlens must end at T = 40; found 4294967336");
  expect_case_refused({.batch = 2, .cu_seqlens = {0, 40}},
                      "cu_seqlens must come with a batch size of 1 (pack the sequences along T); found B = 2");
}

TEST(Arguments, Outputs) {
  expect_refusals(
      {forward, decode},
      {
          {"o must have shape [B, T, HV, V] = [1, 10, 4, 6]; found none", [](Arguments& a) { a.outputs.o = {}; }},
          {"o must have no stride of 0, since it is written; found strides [240, 0, 6, 1]",
           [](Arguments& a) { a.outputs.o.strides[1] = 0; }},
          {"final_state must be float32; found bfloat16",
           [](Arguments& a) { a.outputs.final_state.dtype = DType::bfloat16; }},
      });
  const Case with_states{.intermediate_states = 1};
  expect_refusals(
      {forward},
      {
          {"state_interval (chunk_size) must be 32 or 64; found 0", [](Arguments& a) { a.outputs.state_interval = 0; }},
          {"intermediate_states must have shape [C, HV, K, V] = [1, 1, 32, 32]; found [1, 1, 32, 8]",
           [](Arguments& a) { a.outputs.intermediate_states.shape[3] = 8; }},
      },
      with_states);
  EXPECT_EQ(refusal(decode, with_states, [](Arguments&) {}),
            "intermediate_states must be absent, since only chunk_forward writes them; found a tensor");
}

TEST(Arguments, Gradients) {
  expect_refusals(
      {backward},
      {
          {"the gradient of o must be float32, like q; found float16",
           [](Arguments& a) { a.from.o.dtype = DType::float16; }},
          {"the gradient of k must have shape [B, T, H, K] = [1, 10, 2, 8]; found none",
           [](Arguments& a) { a.to.k = {}; }},
          {"the gradient of beta must be float32, like beta; found bfloat16",
           [](Arguments& a) { a.to.beta.dtype = DType::bfloat16; }},
          {"the gradient of A_log must be float32, like its input; found float16",
           [](Arguments& a) { a.to.a_log.dtype = DType::float16; }},
          {"the gradient of dt_bias must have shape [HV * K] = [32]; found [4]",
           [](Arguments& a) { a.to.dt_bias = a.to.a_log; }},
          {"accepted", [](Arguments& a) { a.to.a_log = a.to.dt_bias = a.to.initial_state = a.from.final_state = {}; }},
      });
}

TEST(Arguments, Workspace) {
  expect_refusals(
      {forward, decode, backward},
      {
          {"workspace must point to memory; found a null pointer", [](Arguments& a) { a.workspace.data = nullptr; }},
          {"workspace must be aligned to 64 bytes; found an address 4 past that",
           [](Arguments& a) { a.workspace.data = static_cast<float*>(a.workspace.data) + 1; }},
      });
  const std::size_t needed = cpu::chunk_backward_workspace_bytes(Call(valid_case()).inputs(), valid_case().options, 1);
  EXPECT_EQ(refusal(backward, valid_case(),
                    [](Arguments& a) {
                      a.workspace.bytes = cpu::chunk_backward_workspace_bytes(a.inputs, a.options, 1) - 1;
                    }),
            "workspace must hold at least " + std::to_string(needed) + " bytes; found " + std::to_string(needed - 1));
}

}  // namespace
}  // namespace tercet::kda::tests
