#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace tercet::agent {

struct DecodedText {
  std::string text;     // UTF-8, without a byte order mark, its lines ended by \n
  std::string guess{};  // the encoding, if the bytes did not prove it
};

// `encoding` is a name that iconv knows, or empty to find out; a byte order mark overrules it. Nothing if the bytes are
// not text. Fault::invalid, with the line, if they are not valid in their encoding.
std::optional<DecodedText> decode_text(std::string_view bytes, const std::string& encoding = {});

// Bytes that are not UTF-8 become U+FFFD.
std::string valid_utf8(std::string_view bytes);
bool is_blank(std::string_view text);

}  // namespace tercet::agent
