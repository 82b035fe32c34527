#include "cpu/sum.h"

#include <algorithm>
#include <array>
#include <bit>

namespace tercet::ep::cpu {
namespace {

constexpr std::int64_t kPiece = 1024;  // sums that stay in the first-level cache

float widen(float value) { return value; }
float widen(std::uint16_t value) { return std::bit_cast<float>(std::uint32_t{value} << 16U); }

void narrow(float value, float& to) { to = value; }
void narrow(float value, std::uint16_t& to) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t nearest_even = (bits + 0x7FFFU + ((bits >> 16U) & 1U)) >> 16U;
  const bool is_nan = (bits & 0x7FFFFFFFU) > 0x7F800000U;
  to = static_cast<std::uint16_t>(is_nan ? 0x7FFFU : nearest_even);
}

// Memory is the limit here, and the compiler's own vectors reach it.
template <class Stored>
void add(std::span<const std::byte* const> terms, std::int64_t bytes, std::byte* sum) {
  const std::int64_t count = bytes / std::int64_t{sizeof(Stored)};
  std::array<float, kPiece> sums;  // NOLINT(*-member-init): each piece clears what it uses
  for (std::int64_t first = 0; first < count; first += kPiece) {
    const std::int64_t size = std::min(kPiece, count - first);
    std::fill_n(sums.begin(), size, 0.0F);
    for (const std::byte* term : terms) {
      const Stored* values = reinterpret_cast<const Stored*>(term) + first;
      for (std::int64_t i = 0; i < size; ++i) sums[i] += widen(values[i]);
    }
    Stored* out = reinterpret_cast<Stored*>(sum) + first;
    for (std::int64_t i = 0; i < size; ++i) narrow(sums[i], out[i]);
  }
}

}  // namespace

void add_arrays(Element element, std::span<const std::byte* const> terms, std::int64_t bytes, std::byte* sum) {
  (element == Element::bfloat16 ? add<std::uint16_t> : add<float>)(terms, bytes, sum);
}

}  // namespace tercet::ep::cpu
