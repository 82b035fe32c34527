#include "tools/json_fields.h"

#include "common/error.h"

namespace tercet::agent {

Json json_or_null(std::string_view text) {
  try {
    return parse_json(text, kMaxPeerJsonDepth);
  } catch (const Error&) {
    return nullptr;
  }
}

std::string as_utf8(std::string bytes) { return parse_json(dump_json(std::move(bytes))).get<std::string>(); }

void add_line(std::string& text, std::string_view piece) {
  if (!piece.empty() && !text.empty() && !text.ends_with('\n')) text += '\n';
  text += piece;
}

}  // namespace tercet::agent
