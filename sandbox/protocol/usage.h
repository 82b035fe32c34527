#pragma once

#include <cstdint>

namespace tercet::sandbox {

// As the guest reports it. CPU time is in ticks since boot, over all CPUs; the rest is in bytes.
struct GuestUsage {
  std::uint64_t cpu_busy = 0;
  std::uint64_t cpu_total = 0;
  std::uint64_t memory_used = 0;
  std::uint64_t memory_cached = 0;
  std::uint64_t memory_total = 0;
  std::uint64_t disk_used = 0;
  std::uint64_t disk_total = 0;
};

}  // namespace tercet::sandbox
