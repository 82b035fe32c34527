#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string_view>

#include "common/text.h"

// For the kernel's and the system's plain text tables.
namespace tercet::sandbox::agent {

// Removes and returns what comes before the first separator, and removes that too.
inline std::string_view take_until(std::string_view& text, char separator) {
  const std::string_view taken = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(text.size(), taken.size() + 1));
  return taken;
}

inline std::string_view take_line(std::string_view& text) {
  std::string_view line = take_until(text, '\n');
  if (line.ends_with('\r')) line.remove_suffix(1);
  return line;
}

inline std::string_view take_word(std::string_view& text) {
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(' ')));
  return take_until(text, ' ');
}

}  // namespace tercet::sandbox::agent
