#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <string>

#include "tests/call.h"
#include "tests/every_target.h"
#include "tests/reference.h"

namespace tercet::kda::tests {
namespace {

/// The arithmetic is float32 throughout, so a 16-bit result adds only its own rounding.
double tolerance(const Tensor& result) { return result.view().dtype == DType::float32 ? 1e-4 : 0x1p-8; }

void expect_close(const char* name, const Tensor& found, const Values& expected) {
  if (found.view().present()) {
    Values values = found.values();
    const std::size_t written = std::min(values.size(), expected.size());
    EXPECT_TRUE(std::all_of(values.begin() + static_cast<Index>(written), values.end(), [](double value) {
      return std::isnan(value);
    })) << name;
    values.resize(written);
    EXPECT_LE(relative_error(values, {expected.begin(), expected.begin() + static_cast<Index>(written)}),
              tolerance(found))
        << name;
    EXPECT_TRUE(found.gaps_are_untouched()) << name;
  }
}

void forget(Tensor& tensor) { tensor.assign(Values(tensor.size(), std::numeric_limits<double>::quiet_NaN())); }

void check_forward(Call& call) {
  const Expected expected = reference_forward(call);
  on_every_target([&] {
    for (const bool chunked : {true, false}) {
      SCOPED_TRACE(chunked ? "chunk_forward" : "recurrent_forward");
      forget(call.o);
      forget(call.final_state);
      chunked ? call.chunk_forward(2) : call.recurrent_forward(2);
      expect_close("o", call.o, expected.o);
      expect_close("final_state", call.final_state, expected.final_state);
    }
    expect_close("intermediate_states", call.intermediate_states, expected.intermediate_states);
    forget(call.intermediate_states);
  });
}

/// Along random signs, an error shows with about its L2 norm.
void check_backward(Call& call) {
  std::array<Values, kInputs> directions;
  std::array<double, kInputs> expected{};
  for (std::size_t input = 0; input < kInputs; ++input) {
    Values& direction = directions.at(input);
    direction.resize(call.input.at(input).size());
    std::ranges::generate(direction, [&call] { return call.random() % 2 == 0 ? 1.0 : -1.0; });
    expected.at(input) = direction.empty() ? 0 : reference_derivative(call, static_cast<Input>(input), direction);
  }
  on_every_target([&] {
    call.chunk_backward(2);
    for (std::size_t input = 0; input < kInputs; ++input) {
      Tensor& gradient = call.gradient.at(input);
      const Values values = gradient.values();
      const double found = std::inner_product(values.begin(), values.end(), directions.at(input).begin(), 0.0);
      // Rounding to 16 bits errs by up to half the tolerance in norm, and by three times that along a direction.
      const double spread = gradient.view().dtype == DType::float32 ? 1 : 2;
      EXPECT_NEAR(found, expected.at(input), spread * tolerance(gradient) * norm(values)) << kInputNames.at(input);
      EXPECT_TRUE(std::isfinite(found) && gradient.gaps_are_untouched()) << kInputNames.at(input);
      forget(gradient);
    }
  });
}

void check(Call& call) {
  check_forward(call);
  check_backward(call);
}

void check(const Case& spec) {
  Call call(spec);
  check(call);
}

void redraw(Call& call, Input input, double mean, double deviation) {
  call.input.at(input).assign(normal_values(call.input.at(input).size(), call.random, mean, deviation));
}

TEST(Accuracy, RandomShapesStridesAndOptions) {
  for (std::uint64_t seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    check(random_case(seed));
  }
}

TEST(Accuracy, ExtremeHeadSizes) {
  check({.tokens = 18, .key_size = 256, .value_size = 256});
  check({.tokens = 18, .key_size = 255, .value_size = 1});
  check({.tokens = 18, .key_size = 1, .value_size = 255, .options = {}});
}

TEST(Accuracy, LengthsAroundTheSpansOfTheBackwardPass) {
  for (const Index tokens : {255, 256, 257, 512, 800}) {
    SCOPED_TRACE(tokens);
    Call call({.tokens = tokens, .key_size = 20, .value_size = 8});
    redraw(call, kG, -6, 1);
    redraw(call, kBeta, -3, 1);
    check(call);
  }
  check({.tokens = 900, .value_heads = 2, .key_size = 8, .value_size = 8, .cu_seqlens = {0, 3, 300, 300, 900}});
}

TEST(Accuracy, ValueFirstStatesCutIntoSlices) {
  check({.tokens = 70,
         .key_size = 48,
         .value_size = 112,
         .state_layout = Layout::last_two_swapped,
         .intermediate_states = 2});
}

TEST(Accuracy, NoTokens) {
  check({.tokens = 0, .value_heads = 2});
  check({.batch = 0, .value_heads = 2});
  check({.tokens = 0, .cu_seqlens = {0}});
  check({.tokens = 0, .cu_seqlens = {0, 0, 0}, .has_initial_state = false});
}

TEST(Accuracy, GatesThatWipeTheStateBesideSlowOnes) {
  for (const double wipe : {-90.0, -1e4, -std::numeric_limits<double>::infinity()}) {
    SCOPED_TRACE(wipe);
    Call call({.tokens = 70, .options = {.scale = std::nullopt, .normalize_qk = true}});
    Values gates = normal_values(call.input[kG].size(), call.random, -1e-3, 1e-4);
    for (double& gate : gates) {
      gate = call.random() % 20 == 0 ? wipe : gate;
    }
    std::fill_n(gates.begin() + (37 * call.spec.key_size), call.spec.key_size, wipe);
    call.input[kG].assign(gates);
    check(call);
  }
}

TEST(Accuracy, GateGradientsUnderStrongDecay) {
  for (const Gate gate : {Gate::softplus, Gate::bounded}) {
    Call call({});
    call.spec.options.gate = gate;
    redraw(call, kG, 20, 1);
    check(call);
  }
}

TEST(Accuracy, GatesInTheirFlatTail) {
  for (const Gate gate : {Gate::softplus, Gate::bounded}) {
    Call call({});
    call.spec.options.gate = gate;
    redraw(call, kG, -30, 1);
    check(call);
  }
}

TEST(Accuracy, AStateThatHasAlmostDecayedIsKept) {
  Call call({.tokens = 20, .options = {}});
  redraw(call, kG, -2, 0.1);
  redraw(call, kBeta, 0, 0);
  check_forward(call);
}

TEST(Accuracy, RoundingOfASlowDecayDoesNotCompound) {
  // exp(g) lies halfway between two floats.
  Call call({.tokens = 20000, .key_size = 4, .value_size = 4, .options = {}});
  redraw(call, kG, -100.5 * 0x1p-24, 0);
  redraw(call, kBeta, 0, 0);
  check_forward(call);
}

TEST(Accuracy, RepeatedAndNearlyCollinearKeys) {
  for (const Beta beta : {Beta::sigmoid, Beta::double_sigmoid}) {
    for (const double noise : {0.0, 0.2}) {
      SCOPED_TRACE(noise);
      Call call({.tokens = 1024, .key_size = 64, .value_size = 4});
      call.spec.options.beta = beta;
      const Values first = normal_values(call.spec.key_size, call.random);
      Values keys = normal_values(call.input[kK].size(), call.random, 0, noise);
      for (std::size_t index = 0; index < keys.size(); ++index) {
        keys[index] += first[index % first.size()];
      }
      call.input[kK].assign(keys);
      redraw(call, kG, -12, 1);
      redraw(call, kBeta, 6, 1);
      check(call);
    }
  }
}

TEST(Accuracy, KeysAndQueriesOfZero) {
  Call call({});
  for (const Input input : {kQ, kK}) {
    Values values = call.input.at(input).values();
    std::fill_n(values.begin() + (5 * call.spec.key_size), 3 * call.spec.key_size, 0);
    call.input.at(input).assign(values);
  }
  check(call);
}

}  // namespace
}  // namespace tercet::kda::tests
