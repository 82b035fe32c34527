#pragma once

#include <charconv>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace tercet::sandbox {

// Nothing unless the whole text is a decimal number that fits.
template <class Integer = std::uint32_t>
std::optional<Integer> parse_integer(std::string_view text) {
  Integer value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc{} && end == text.data() + text.size() ? std::optional(value) : std::nullopt;
}

std::string base64_encode(std::string_view bytes);

}  // namespace tercet::sandbox
