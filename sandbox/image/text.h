#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace tercet::sandbox {

// The parts between separators, without the empty ones.
inline std::vector<std::string> split_on(std::string_view text, char separator) {
  std::vector<std::string> parts;
  while (!text.empty()) {
    const std::string_view part = text.substr(0, text.find(separator));
    if (!part.empty()) parts.emplace_back(part);
    text.remove_prefix(part.size() + (part.size() < text.size() ? 1 : 0));
  }
  return parts;
}

inline std::string without_blanks(const std::string& text) {
  const std::size_t start = text.find_first_not_of(" \t");
  return start == std::string::npos ? "" : text.substr(start, text.find_last_not_of(" \t") + 1 - start);
}

// Somebody else's text, fit for a message: in quotes, short, and without control characters.
inline std::string in_quotes(std::string_view text) {
  constexpr std::size_t kShownBytes = 300;
  std::string shown(text.substr(0, kShownBytes));
  for (char& letter : shown)
    if (static_cast<unsigned char>(letter) < ' ' || letter == '\x7f') letter = '?';
  return '"' + shown + (text.size() > kShownBytes ? "...\"" : "\"");
}

}  // namespace tercet::sandbox
