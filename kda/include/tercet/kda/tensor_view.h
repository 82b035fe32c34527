#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <stdexcept>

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

  /// A row-major view. `data` may be const, since the kernels never write to their inputs.
  [[nodiscard]] static TensorView contiguous(const void* data, DType dtype, std::initializer_list<std::int64_t> shape) {
    if (shape.size() > kMaxRank) {
      throw std::invalid_argument("a TensorView has at most 5 dimensions");
    }
    TensorView view{const_cast<void*>(data), dtype, static_cast<int>(shape.size())};
    std::int64_t stride = 1;
    for (std::size_t dimension = shape.size(); dimension-- > 0;) {
      view.shape.at(dimension) = shape.begin()[dimension];
      view.strides.at(dimension) = stride;
      stride *= view.shape.at(dimension);
    }
    return view;
  }
};

}  // namespace tercet::kda
