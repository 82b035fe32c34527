#include "tests/tensor.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "cpu/elements.h"

namespace tercet::kda::tests {
namespace {

constexpr std::byte kUnwritten{0xFF};

}  // namespace

Tensor::Tensor(const Shape& shape, DType dtype, Layout layout, Random& random)
    : view_{.dtype = dtype, .rank = static_cast<int>(shape.size())}, offsets_{0} {
  const bool scattered = layout == Layout::scattered;
  std::vector<std::size_t> innermost_first(shape.size());
  std::iota(innermost_first.rbegin(), innermost_first.rend(), 0);
  if (layout == Layout::last_two_swapped) {
    std::swap(innermost_first[0], innermost_first[1]);
  } else if (scattered) {
    std::shuffle(innermost_first.begin() + static_cast<Index>(random() % 2), innermost_first.end(), random);
  }

  Index stride = 1;
  for (const std::size_t dimension : innermost_first) {
    stride += scattered && random() % 3 == 0 ? 1 : 0;
    const bool reversed = scattered && random() % 6 == 0;
    view_.shape.at(dimension) = shape[dimension];
    view_.strides.at(dimension) = reversed ? -stride : stride;
    origin_ += reversed ? stride * std::max<Index>(shape[dimension] - 1, 0) : 0;
    stride *= std::max<Index>(shape[dimension], 1);
  }

  for (std::size_t dimension = 0; dimension < shape.size(); ++dimension) {
    for (const Index offset : std::exchange(offsets_, {})) {
      for (Index index = 0; index < shape[dimension]; ++index) {
        offsets_.push_back(offset + (index * view_.strides.at(dimension)));
      }
    }
  }
  if (!offsets_.empty()) {
    bytes_.assign((origin_ + *std::ranges::max_element(offsets_) + 1) * size_of(dtype), kUnwritten);
  }
}

TensorView Tensor::view() const {
  TensorView view = view_;
  view.data = bytes_.empty() ? nullptr : &bytes_[origin_ * size_of(view.dtype)];
  return view;
}

Values Tensor::values() const {
  const cpu::Row memory{view().data, view_.dtype, 1};
  Values values(size());
  std::ranges::transform(offsets_, values.begin(), [&](Index offset) { return memory.get(offset); });
  return values;
}

void Tensor::assign(const Values& values) {
  void* data = view().data;
  for (std::size_t index = 0; index < size(); ++index) {
    const Index offset = offsets_[index];
    if (view_.dtype == DType::int32) {
      static_cast<std::int32_t*>(data)[offset] = static_cast<std::int32_t>(values.at(index));
    } else if (view_.dtype == DType::int64) {
      static_cast<std::int64_t*>(data)[offset] = static_cast<std::int64_t>(values.at(index));
    } else {
      cpu::Row{data, view_.dtype, 1}.set(offset, static_cast<float>(values.at(index)));
    }
  }
}

bool Tensor::gaps_are_untouched() const {
  std::vector<std::byte> gaps = bytes_;
  const Index element = size_of(view_.dtype);
  for (const Index offset : offsets_) {
    std::fill_n(&gaps[(origin_ + offset) * element], element, kUnwritten);
  }
  return std::ranges::all_of(gaps, [](std::byte byte) { return byte == kUnwritten; });
}

Values normal_values(std::size_t count, Random& random, double mean, double deviation) {
  std::normal_distribution<double> normal;
  Values values(count);
  std::ranges::generate(values, [&] { return mean + (deviation * normal(random)); });
  return values;
}

double norm(const Values& values) {
  return std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0));
}

double relative_error(const Values& found, const Values& expected) {
  if (found.size() != expected.size()) {
    return std::numeric_limits<double>::infinity();
  }
  Values difference(found.size());
  std::ranges::transform(found, expected, difference.begin(), std::minus<>());
  return norm(difference) / std::max(norm(expected), std::numeric_limits<double>::min());
}

}  // namespace tercet::kda::tests
