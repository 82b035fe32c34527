#include "loop/wording.h"

#include <algorithm>
#include <cctype>

#include "common/encoding.h"

namespace tercet::agent {

std::string joined(const std::vector<std::string>& items, std::string_view separator) {
  std::string text;
  for (const std::string& item : items) text.append(&item == items.data() ? "" : separator).append(item);
  return text;
}

std::size_t character_start(std::string_view text, std::size_t at) {
  if (at >= text.size()) return text.size();
  while (at > 0 && (static_cast<unsigned char>(text[at]) & 0xC0) == 0x80) --at;
  return at;
}

std::string one_line(std::string_view text, std::size_t max_bytes) {
  text = trim_space(text);
  std::string line(text.substr(0, character_start(text, max_bytes)));
  std::ranges::replace_if(line, [](unsigned char byte) { return byte < 0x20 || byte == 0x7F; }, ' ');
  return line.size() < text.size() ? line + "..." : line;
}

std::string shell_word(std::string_view text) {
  const auto plain = [](unsigned char byte) {
    return (byte < 0x80 && std::isalnum(byte) != 0) || byte == '/' || byte == '.' || byte == '_' || byte == '-';
  };
  if (!text.empty() && std::ranges::all_of(text, plain)) return std::string(text);
  std::string quoted = "'";
  for (const char character : text) quoted += character == '\'' ? std::string(R"('\'')") : std::string(1, character);
  return quoted + "'";
}

}  // namespace tercet::agent
