#include "cpu/elements.h"

#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <limits>

#include "tests/call.h"
#include "tests/every_target.h"

namespace tercet::kda::tests {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

/// Checks each finite value, and the floats at and beside the midpoint between it and the next.
void check_rounding(float (*widen)(std::uint16_t), std::uint16_t (*narrow)(float), std::uint16_t infinity) {
  for (std::uint16_t bits = 0; bits + 1 < infinity; ++bits) {
    const auto next = static_cast<std::uint16_t>(bits + 1);
    const float middle = widen(bits) + ((widen(next) - widen(bits)) / 2);
    ASSERT_TRUE(narrow(widen(bits)) == bits && narrow(-widen(bits)) == (bits | 0x8000U) &&
                narrow(std::nextafter(middle, 0.0F)) == bits && narrow(std::nextafter(middle, kInfinity)) == next &&
                narrow(middle) == (bits % 2 == 0 ? bits : next))
        << bits;
  }
  EXPECT_EQ(widen(infinity), kInfinity);
  EXPECT_EQ(narrow(std::numeric_limits<float>::max()), infinity);
  EXPECT_TRUE(std::isnan(widen(narrow(std::bit_cast<float>(0x7F800001U)))));
}

TEST(Elements, Bfloat16RoundsToNearestEven) {
  EXPECT_EQ(cpu::from_bfloat16(0xC020), -2.5F);
  check_rounding(cpu::from_bfloat16, cpu::to_bfloat16, 0x7F80);
}

TEST(Elements, Float16RoundsToNearestEven) {
  EXPECT_EQ(cpu::from_float16(0xC100), -2.5F);
  EXPECT_EQ(cpu::from_float16(1), 0x1p-24F);
  EXPECT_EQ(cpu::to_float16(65519.0F), 0x7BFF);
  EXPECT_EQ(cpu::to_float16(65520.0F), 0x7C00);
  check_rounding(cpu::from_float16, cpu::to_float16, 0x7C00);
}

TEST(Elements, VectorsRoundAsScalarsDo) {
  Call call({.tokens = 1, .dtype = DType::bfloat16, .intermediate_states = 1});
  Values state = call.input[kInitialState].values();
  state[0] = 1 + 0x1p-8;
  state[1] = 1 + (3 * 0x1p-8);
  state[2] = -std::numeric_limits<double>::infinity();
  call.input[kInitialState].assign(state);
  Tensor expected = call.intermediate_states;
  expected.assign(state);
  on_every_target([&] {
    call.chunk_forward();
    EXPECT_TRUE(call.intermediate_states.values() == expected.values());
  });
}

TEST(TensorView, ContiguousIsRowMajor) {
  float value = 0;
  const TensorView view = TensorView::contiguous(&value, DType::float32, {2, 3, 4});
  EXPECT_EQ(view.rank, 3);
  EXPECT_EQ(view.shape, (decltype(view.shape){2, 3, 4}));
  EXPECT_EQ(view.strides, (decltype(view.strides){12, 4, 1}));
  EXPECT_THROW((void)TensorView::contiguous(&value, DType::float32, {1, 1, 1, 1, 1, 1}), std::invalid_argument);
}

}  // namespace
}  // namespace tercet::kda::tests
