#pragma once

#include <cstdint>

namespace tercet::sandbox {

struct Range {
  std::uint64_t start = 0;
  std::uint64_t length = 0;

  std::uint64_t end() const { return start + length; }
  bool operator==(const Range&) const = default;
};

}  // namespace tercet::sandbox
