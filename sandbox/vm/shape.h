#pragma once

#include <compare>
#include <cstdint>

namespace tercet::sandbox {

inline constexpr std::uint64_t kMiB = std::uint64_t{1} << 20;
// Every guest sees a disk of this size, so that a restored one can be given drives. Past its true end, writes fail.
inline constexpr std::uint64_t kLargestGuestDisk = std::uint64_t{1} << 43;

struct Shape {
  int cpus = 1;
  int memory_mib = 512;
  int disk_mib = 8192;  // writable space, beside the image

  auto operator<=>(const Shape&) const = default;
};

}  // namespace tercet::sandbox
