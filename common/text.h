#pragma once

#include <charconv>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace tercet {

// Nothing unless the whole text is a decimal number that fits.
template <class Integer = std::uint32_t>
std::optional<Integer> parse_integer(std::string_view text) {
  Integer value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc{} && end == text.data() + text.size() ? std::optional(value) : std::nullopt;
}

// Quoted, so that a POSIX shell reads exactly this text.
inline std::string shell_word(std::string_view text) {
  std::string word = "'";
  for (const char letter : text) word += letter == '\'' ? std::string("'\\''") : std::string(1, letter);
  return word + "'";
}

std::string base64_encode(std::string_view bytes);

// In a time that says nothing of where they differ. An empty secret matches nothing.
bool same_secret(std::string_view offered, std::string_view secret);

}  // namespace tercet
