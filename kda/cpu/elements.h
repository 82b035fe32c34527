#pragma once

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "tercet/kda/tensor_view.h"

// Single elements of a caller's tensor, in any float type. Narrowing rounds to nearest, ties to even.

namespace tercet::kda::cpu {

using Index = std::int64_t;

inline float from_bfloat16(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16U); }

inline std::uint16_t to_bfloat16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return static_cast<std::uint16_t>(std::isnan(value) ? 0x7FC0U : (bits + 0x7FFFU + ((bits >> 16U) & 1U)) >> 16U);
}

inline float from_float16(std::uint16_t bits) {
  const std::uint32_t exponent = (bits >> 10U) & 0x1FU;
  const std::uint32_t fraction = bits & 0x3FFU;
  const std::uint32_t wide_exponent = exponent == 0x1FU ? 0xFFU : exponent + 127U - 15U;
  const float magnitude = exponent == 0 ? static_cast<float>(fraction) * 0x1p-24F
                                        : std::bit_cast<float>((wide_exponent << 23U) | (fraction << 13U));
  return (bits & 0x8000U) != 0 ? -magnitude : magnitude;
}

inline std::uint16_t to_float16(float value) {
  const std::uint32_t sign = std::signbit(value) ? 0x8000U : 0U;
  const float magnitude = std::abs(value);
  std::uint32_t rest = 0x7E00U;
  if (magnitude < 0x1p-14F) {
    rest = static_cast<std::uint32_t>(std::lrint(magnitude * 0x1p24F));
  } else if (magnitude < 0x1p16F) {
    const std::uint32_t bits = std::bit_cast<std::uint32_t>(magnitude) - ((127U - 15U) << 23U);
    rest = (bits + 0xFFFU + ((bits >> 13U) & 1U)) >> 13U;
  } else if (!std::isnan(value)) {
    rest = 0x7C00U;
  }
  return static_cast<std::uint16_t>(sign | rest);
}

/// The elements of a view along one dimension.
struct Row {
  void* data = nullptr;
  DType dtype = DType::float32;
  Index stride = 0;

  /// The row that starts `offset` elements further on in memory.
  [[nodiscard]] Row shifted(Index offset) const {
    return {static_cast<std::byte*>(data) + (offset * size_of(dtype)), dtype, stride};
  }

  [[nodiscard]] Row from(Index index) const { return shifted(index * stride); }

  [[nodiscard]] float get(Index index) const {
    if (dtype == DType::float32) {
      return static_cast<const float*>(data)[index * stride];
    }
    const std::uint16_t bits = static_cast<const std::uint16_t*>(data)[index * stride];
    return dtype == DType::bfloat16 ? from_bfloat16(bits) : from_float16(bits);
  }

  void set(Index index, float value) const {
    if (dtype == DType::float32) {
      static_cast<float*>(data)[index * stride] = value;
    } else {
      static_cast<std::uint16_t*>(data)[index * stride] =
          dtype == DType::bfloat16 ? to_bfloat16(value) : to_float16(value);
    }
  }
};

/// Evenly spaced rows of a view: the tokens of one head, or the rows of one state.
struct Rows {
  Row first;
  Index stride = 0;

  [[nodiscard]] bool present() const { return first.data != nullptr; }
  [[nodiscard]] Row operator[](Index row) const { return first.shifted(row * stride); }
  [[nodiscard]] Rows from(Index row, Index column = 0) const { return {(*this)[row].from(column), stride}; }
  [[nodiscard]] Rows transposed() const { return {{first.data, first.dtype, stride}, first.stride}; }
};

inline Row vector_of(const TensorView& view) { return {view.data, view.dtype, view.strides[0]}; }

/// view[batch, token.., head, :]
inline Rows tokens_of(const TensorView& view, Index batch, Index token, Index head) {
  const Row origin{view.data, view.dtype, view.strides[3]};
  return {origin.shifted((batch * view.strides[0]) + (token * view.strides[1]) + (head * view.strides[2])),
          view.strides[1]};
}

/// view[batch, token.., head]
inline Row scalars_of(const TensorView& view, Index batch, Index token, Index head) {
  return tokens_of(view, batch, token, head).transposed().first;
}

/// view[slot, head, :, :]
inline Rows state_of(const TensorView& view, Index slot, Index head) {
  const Row origin{view.data, view.dtype, view.strides[3]};
  return {origin.shifted((slot * view.strides[0]) + (head * view.strides[1])), view.strides[2]};
}

}  // namespace tercet::kda::cpu
