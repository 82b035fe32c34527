#pragma once

#include <array>
#include <cstdint>

namespace tercet::kda {

enum class DType : std::uint8_t { float16, bfloat16, float32, int32, int64 };

constexpr int size_of(DType type) {
  switch (type) {
    case DType::float16:
    case DType::bfloat16:
      return 2;
    case DType::float32:
    case DType::int32:
      return 4;
    case DType::int64:
      return 8;
  }
  return 0;
}

/// Memory that the caller owns. Strides count elements. A default-constructed view stands for an absent argument.
struct TensorView {
  static constexpr int kMaxRank = 5;

  void* data = nullptr;
  DType dtype = DType::float32;
  int rank = 0;
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> strides{};

  [[nodiscard]] constexpr bool present() const { return rank > 0; }
};

}  // namespace tercet::kda
