#include <gtest/gtest.h>
#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <memory>
#include <string>

#include "tests/call.h"
#include "tests/every_target.h"

namespace tercet::kda::tests {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

Values first_tokens(const Call& call, Index count) {
  Values values = call.o.values();
  values.resize(count * call.spec.value_size);
  return values;
}

TEST(Causality, ALaterTokenChangesNoBitOfAnEarlierOutput) {
  constexpr Index kChanged = 21;
  on_every_target([&] {
    for (const Input input : {kQ, kK, kV, kG, kBeta}) {
      for (const double value : {1e4, -std::numeric_limits<double>::infinity(), kNan}) {
        Call call({});
        call.spec.options.gate = Gate::softplus;
        call.chunk_forward();
        const Values before = call.o.values();
        const Values earlier = first_tokens(call, kChanged);
        Values values = call.input.at(input).values();
        std::fill(values.begin() + (static_cast<Index>(values.size()) / call.spec.tokens * kChanged), values.end(),
                  value);
        call.input.at(input).assign(values);
        call.chunk_forward();
        EXPECT_TRUE(first_tokens(call, kChanged) == earlier && call.o.values() != before)
            << kInputNames.at(input) << " = " << value;
      }
    }
  });
}

TEST(Causality, ANanGateIsNotHidden) {
  on_every_target([] {
    for (const Gate gate : {Gate::precomputed, Gate::softplus, Gate::bounded}) {
      Call call({});
      call.spec.options.gate = gate;
      Values gates = call.input[kG].values();
      gates.back() = kNan;
      call.input[kG].assign(gates);
      call.chunk_forward();
      EXPECT_TRUE(std::isnan(call.o.values().back()));
      call.recurrent_forward();
      EXPECT_TRUE(std::isnan(call.o.values().back()));
    }
  });
}

TEST(Denormals, AreFlushedInsideACallAndOnlyThere) {
  Call call({.tokens = 1, .options = {}});
  call.input[kG].assign(Values(call.input[kG].size(), -20));
  call.input[kBeta].assign({0});
  call.input[kInitialState].assign(Values(call.input[kInitialState].size(), 1e-32));
  call.chunk_forward();
  EXPECT_EQ(norm(call.final_state.values()), 0);
  const volatile float smallest = std::numeric_limits<float>::min();
  EXPECT_GT(smallest / 2, 0);
}

TEST(Memory, TheFinalStateMayReplaceTheInitialOne) {
  for (const Layout layout : {Layout::contiguous, Layout::last_two_swapped, Layout::scattered}) {
    for (const auto forward : {cpu::chunk_forward, cpu::recurrent_forward}) {
      for (const Values& boundaries : {Values{0, 100}, Values{0, 1, 1, 100}}) {
        const Call call(
            {.tokens = 100, .key_size = 64, .value_size = 64, .cu_seqlens = boundaries, .state_layout = layout});
        Scratch scratch(std::max(cpu::chunk_forward_workspace_bytes(call.inputs(), call.spec.options, 2),
                                 cpu::recurrent_forward_workspace_bytes(call.inputs(), call.spec.options, 2)));
        Outputs outputs = call.outputs();
        forward(call.inputs(), call.spec.options, outputs, scratch.workspace(), 2);
        const Values o = call.o.values();
        outputs.final_state = call.inputs().initial_state;
        forward(call.inputs(), call.spec.options, outputs, scratch.workspace(), 2);
        EXPECT_TRUE(call.input[kInitialState].values() == call.final_state.values() && call.o.values() == o);
      }
    }
  }
}

TEST(Memory, OffsetsHave64Bits) {
  constexpr Index kStride = Index{1} << 30U;
  constexpr std::size_t kBytes = 3 * kStride * sizeof(float);
  void* mapping = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) {
    GTEST_SKIP() << "this system will not reserve 12 GiB of addresses";
  }
  const auto unmap = [](float* memory) { munmap(memory, kBytes); };
  const std::unique_ptr<float, decltype(unmap)> memory(static_cast<float*>(mapping), unmap);

  const Call call({.tokens = 3});
  call.chunk_forward();
  const Index size = call.spec.value_size;
  Inputs inputs = call.inputs();
  Outputs outputs = call.outputs();
  for (Index token = 0; token < 3; ++token) {
    std::copy_n(static_cast<const float*>(inputs.v.data) + (token * size), size, memory.get() + (token * kStride));
  }
  inputs.v.data = memory.get();
  outputs.o.data = memory.get() + size;
  inputs.v.strides[1] = outputs.o.strides[1] = kStride;
  Scratch scratch(cpu::chunk_forward_workspace_bytes(inputs, call.spec.options, 1));
  cpu::chunk_forward(inputs, call.spec.options, outputs, scratch.workspace(), 1);
  const float* last = memory.get() + size + (2 * kStride);
  const Values expected = call.o.values();
  EXPECT_TRUE(std::equal(last, last + size, expected.end() - size));
}

TEST(Memory, AGradientMayBeBroadcast) {
  Call call({});
  call.o_gradient.assign(Values(call.o_gradient.size(), 1));
  call.chunk_backward();
  const Values expected = call.gradient[kK].values();
  float one = 1;
  OutputGradients gradients = call.output_gradients();
  gradients.o.data = &one;
  gradients.o.strides = {};
  call.gradient[kK].assign(Values(expected.size(), kNan));
  Scratch scratch(cpu::chunk_backward_workspace_bytes(call.inputs(), call.spec.options, 1));
  cpu::chunk_backward(call.inputs(), call.spec.options, gradients, call.input_gradients(), scratch.workspace(), 1);
  EXPECT_TRUE(call.gradient[kK].values() == expected);
}

TEST(Memory, TheWorkspaceOfAMillionTokensIsSmallerThanOneInput) {
  constexpr Index kTokens = 1'000'000;
  const Call call({.key_size = 128, .value_size = 128});
  Inputs inputs = call.inputs();
  const std::size_t forward = cpu::chunk_forward_workspace_bytes(inputs, call.spec.options, 2);
  for (TensorView* view : {&inputs.q, &inputs.k, &inputs.v, &inputs.g, &inputs.beta}) {
    view->shape[1] = kTokens;
  }
  EXPECT_EQ(cpu::chunk_forward_workspace_bytes(inputs, call.spec.options, 2), forward);
  EXPECT_LT(cpu::chunk_backward_workspace_bytes(inputs, call.spec.options, 2), kTokens * 128 * sizeof(float));
}

TEST(Dispatch, NamesTheTargetInUse) {
  EXPECT_STREQ(cpu::vector_target(), cpu::supported_kernels().front().target);
#ifdef __x86_64__
  const std::string target = cpu::vector_target();
  EXPECT_EQ(target.starts_with("AVX"), __builtin_cpu_supports("avx2") && __builtin_cpu_supports("aes"));
#endif
}

}  // namespace
}  // namespace tercet::kda::tests
