#pragma once

#include <chrono>
#include <cstdint>
#include <span>

#include "vm/shape.h"

// What is asked of running guests when they crowd the host. There is no I/O here.
namespace tercet::sandbox {

// Hundredths of the memory that guests may have. Each step leaves room for guests to grow before the next.
inline constexpr std::uint64_t kAdmitPercent = 80;
inline constexpr std::uint64_t kReturnPercent = 85;  // so that the evicted are back before anything new starts
inline constexpr std::uint64_t kShedPercent = 90;

enum class Relief : std::uint8_t {
  none,
  shed,   // take a snapshot, after which its memory is page cache
  evict,  // take a snapshot and end the VMM, until there is room again
};

struct MemoryUse {
  std::uint64_t bytes = 0;     // what its VMM has that the kernel cannot take back
  std::uint64_t previous = 0;  // at the look before
  std::uint64_t floor = 0;     // the least since it last shed, which shedding again would not free
  bool evictable = false;
  bool idle = false;

  Relief relief = Relief::none;
  bool held = false;  // it must stand still

  std::uint64_t sheddable() const { return bytes > floor ? bytes - floor : 0; }
};

// What a guest that waits for admission lacks.
struct Shortage {
  std::uint64_t bytes = 0;
  bool owed = false;  // it was evicted and somebody waits for it, so idle guests make way
};

// Sets each guest's `relief` and `held`.
void plan_relief(std::span<MemoryUse*> guests, std::uint64_t limit, Shortage shortage);

struct ProcessorUse {
  std::chrono::milliseconds last_second{};
  int busy_seconds = 0;  // in a row
  bool yields = false;   // it runs at a low priority
};

// Call it each second. Guests that keep computing yield while they outnumber the cores and take most of them.
void plan_priorities(std::span<ProcessorUse*> guests, unsigned cores);

}  // namespace tercet::sandbox
