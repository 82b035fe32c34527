#pragma once

#include <cstddef>
#include <cstdint>
#include <random>
#include <vector>

#include "tercet/kda/tensor_view.h"

namespace tercet::kda::tests {

using Index = std::int64_t;
using Shape = std::vector<Index>;
using Values = std::vector<double>;
using Random = std::mt19937_64;

enum class Layout : std::uint8_t {
  contiguous,
  last_two_swapped,
  scattered,  ///< dimensions in a random order, with gaps, some of them reversed
};

/// Owns exactly the memory that its view reaches, so that AddressSanitizer sees any access outside.
class Tensor {
 public:
  Tensor() = default;  ///< an absent argument
  /// Every element starts as NaN.
  Tensor(const Shape& shape, DType dtype, Layout layout, Random& random);

  [[nodiscard]] TensorView view() const;
  [[nodiscard]] std::size_t size() const { return offsets_.size(); }

  /// In row-major order, whatever the layout.
  [[nodiscard]] Values values() const;
  void assign(const Values& values);

  /// Whether the memory between the elements is as it started.
  [[nodiscard]] bool gaps_are_untouched() const;

 private:
  TensorView view_;
  Index origin_ = 0;
  std::vector<Index> offsets_;
  mutable std::vector<std::byte> bytes_;
};

Values normal_values(std::size_t count, Random& random, double mean = 0, double deviation = 1);
double norm(const Values& values);
/// The L2 norm of the difference, over that of `expected`.
double relative_error(const Values& found, const Values& expected);

}  // namespace tercet::kda::tests
