#include <cstring>
#include <vector>

#include "cpu/cpu.h"
#include "cpu/sum.h"

namespace tercet::ep::cpu {
namespace {

/// For each of this rank's experts, the slots that hold it, in rank order.
std::vector<std::vector<std::byte*>> find_copies(const ExpertParts& parts) {
  const Geometry& g = parts.member.geometry;
  std::vector<std::vector<std::byte*>> copies(g.own_experts(parts.member.rank));
  for (int i = 0; i < g.ranks * g.homed(); ++i) {
    const int own = parts.experts_to_copy[i] - g.first_expert(parts.member.rank);
    if (own >= 0 && own < std::ssize(copies)) {
      copies[own].push_back(parts.slots[i / g.homed()] + i % g.homed() * parts.part_bytes);
    }
  }
  return copies;
}

}  // namespace

std::int64_t run(const LendExperts& step) {
  std::int64_t sent = 0;
  const std::byte* part = step.own;
  for (const auto& slots : find_copies(step)) {
    for (std::byte* slot : slots) std::memcpy(slot, part, step.part_bytes);
    sent += std::ssize(slots) * step.part_bytes;
    part += step.part_bytes;
  }
  return sent;
}

std::int64_t run(const CollectGradients& step) {
  std::int64_t fetched = 0;
  std::byte* part = step.own;
  for (const auto& slots : find_copies(step)) {
    std::vector<const std::byte*> terms{part};
    terms.insert(terms.end(), slots.begin(), slots.end());
    if (!slots.empty()) add_arrays(step.element, terms, step.part_bytes, part);
    fetched += std::ssize(slots) * step.part_bytes;
    part += step.part_bytes;
  }
  return fetched;
}

void run(const ClearSlots& step) {
  const int homed = step.member.geometry.homed();
  for (int slot = 0; slot < homed && step.experts_to_copy[step.member.rank * homed + slot] >= 0; ++slot) {
    std::memset(step.slots[step.member.rank] + slot * step.part_bytes, 0, step.part_bytes);
  }
}

}  // namespace tercet::ep::cpu
