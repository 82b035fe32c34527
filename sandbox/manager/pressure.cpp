#include "manager/pressure.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace tercet::sandbox {
namespace {

constexpr std::uint64_t kWorthShedding = 16 * kMiB;
constexpr std::uint64_t kHoldAllPercent = 105;
constexpr std::chrono::milliseconds kBusyInASecond{4};  // what each of 250 guests gets of a core
constexpr int kSpinningSeconds = 3;

}  // namespace

void plan_relief(std::span<MemoryUse*> guests, std::uint64_t limit, Shortage shortage) {
  std::uint64_t used = 0;
  for (const MemoryUse* guest : guests) used += guest->bytes;
  const std::uint64_t roomy = used - std::min(used, shortage.bytes);
  const std::uint64_t target = std::min(limit / 100 * kShedPercent, roomy);

  std::uint64_t left = used;
  if (left > target) std::ranges::stable_sort(guests, std::greater{}, &MemoryUse::sheddable);
  for (MemoryUse* guest : guests) {
    const bool is_large = guest->sheddable() >= kWorthShedding;
    guest->relief = is_large && left > target ? Relief::shed : Relief::none;
    if (guest->relief == Relief::shed) left -= guest->sheddable();
    // Guests can write to memory faster than the disk takes it. Small ones go on answering for as long as possible.
    const bool is_culprit = is_large || used > limit / 100 * kHoldAllPercent;
    guest->held = used > limit && is_culprit && (guest->held || guest->bytes > guest->previous);
  }

  const std::uint64_t limit_for_idle = shortage.owed ? std::min(limit, roomy) : limit;
  if (left <= limit_for_idle) return;
  const auto remainder = [](const MemoryUse* guest) {
    return guest->relief == Relief::shed ? guest->floor : guest->bytes;
  };
  std::ranges::stable_sort(guests, std::greater{},
                           [&](const MemoryUse* guest) { return std::pair(guest->idle, remainder(guest)); });
  for (MemoryUse* guest : guests) {
    if (left <= (guest->idle ? limit_for_idle : limit) || !guest->evictable) continue;
    left -= remainder(guest);
    guest->relief = Relief::evict;
  }
}

void plan_priorities(std::span<ProcessorUse*> guests, unsigned cores) {
  unsigned spinning = 0;
  std::chrono::milliseconds taken{};
  for (ProcessorUse* guest : guests) {
    guest->busy_seconds = guest->last_second >= kBusyInASecond ? guest->busy_seconds + 1 : 0;
    if (guest->busy_seconds < kSpinningSeconds) continue;
    ++spinning;
    taken += guest->last_second;
  }
  // If others have most of the processor, as a trainer may, yielding would starve the guests.
  const bool crowded = spinning > cores && 2 * taken > std::chrono::seconds(cores);
  for (ProcessorUse* guest : guests) guest->yields = crowded && guest->busy_seconds >= kSpinningSeconds;
}

}  // namespace tercet::sandbox
