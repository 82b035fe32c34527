#include "loop/tokens.h"

#include "loop/wording.h"

namespace tercet::agent {
namespace {

constexpr std::int64_t kQuarters = 4;
constexpr std::int64_t kTokensPerCall = 16;
constexpr std::int64_t kTokensPerTool = 20;

// In quarters of a token. Prose has about four letters to a token, and many vocabularies give each digit its own.
std::int64_t byte_cost(char character) {
  const auto byte = static_cast<unsigned char>(character);
  if ((byte >= 'a' && byte <= 'z') || byte == ' ') return 1;
  if (byte >= 0x80) return 2;
  return (byte >= '0' && byte <= '9') || byte == '\n' ? kQuarters : 3;
}

template <class Iterator>
std::size_t bytes_within(Iterator first, const Iterator& last, std::int64_t tokens) {
  std::size_t count = 0;
  for (std::int64_t left = tokens * kQuarters; first != last; ++first, ++count) {
    left -= byte_cost(*first);
    if (left < 0) break;
  }
  return count;
}

}  // namespace

std::int64_t estimate_tokens(std::string_view text) {
  std::int64_t quarters = 0;
  for (const char character : text) quarters += byte_cost(character);
  return (quarters + kQuarters - 1) / kQuarters;
}

std::int64_t estimate_tokens(const Message& message) {
  std::int64_t tokens = kTokensPerMessage + estimate_tokens(message.content);
  for (const ToolCall& call : message.calls) {
    tokens += kTokensPerCall + estimate_tokens(call.name) + estimate_tokens(call.arguments);
  }
  return tokens;
}

std::int64_t estimate_tokens(const ToolDescription& tool) {
  return kTokensPerTool + estimate_tokens(tool.name) + estimate_tokens(tool.description) + estimate_tokens(tool.schema);
}

std::int64_t estimate_tokens(const ModelRequest& request) {
  std::int64_t tokens = 0;
  for (const Message& message : request.messages) tokens += estimate_tokens(message);
  for (const ToolDescription& tool : request.tools) tokens += estimate_tokens(tool);
  return tokens;
}

std::string_view head_within(std::string_view text, std::int64_t tokens) {
  return text.substr(0, character_start(text, bytes_within(text.begin(), text.end(), tokens)));
}

std::string_view tail_within(std::string_view text, std::int64_t tokens) {
  std::size_t start = text.size() - bytes_within(text.rbegin(), text.rend(), tokens);
  while (character_start(text, start) != start) ++start;
  return text.substr(start);
}

}  // namespace tercet::agent
