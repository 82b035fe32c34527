#include "memory/decoding.h"

#include <iconv.h>
#include <uchardet/uchardet.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <memory>

#include "common/error.h"

namespace tercet::agent {
namespace {

using namespace std::string_view_literals;

// UTF-32LE's mark starts with UTF-16LE's, so it comes first.
constexpr std::array<std::pair<std::string_view, const char*>, 5> kByteOrderMarks = {{{"\xef\xbb\xbf", "UTF-8"},
                                                                                      {"\xff\xfe\0\0"sv, "UTF-32LE"},
                                                                                      {"\0\0\xfe\xff"sv, "UTF-32BE"},
                                                                                      {"\xff\xfe", "UTF-16LE"},
                                                                                      {"\xfe\xff", "UTF-16BE"}}};

std::size_t valid_prefix(std::string_view bytes) {
  const auto* data = reinterpret_cast<const utf8proc_uint8_t*>(bytes.data());
  utf8proc_ssize_t size = 0;
  for (utf8proc_int32_t point = 0; size < std::ssize(bytes);) {
    const auto used = utf8proc_iterate(data + size, std::ssize(bytes) - size, &point);
    if (used <= 0) break;
    size += used;
  }
  return static_cast<std::size_t>(size);
}

[[noreturn]] void throw_not_valid(std::string_view before, const std::string& encoding) {
  throw Error(Fault::invalid, "line " + std::to_string(1 + std::ranges::count(before, '\n')) + " is not valid " +
                                  encoding + "; repair it, or name the file's encoding with --encoding");
}

std::string to_utf8(std::string_view bytes, const std::string& encoding) {
  if (encoding == "UTF-8") {
    if (const std::size_t valid = valid_prefix(bytes); valid < bytes.size())
      throw_not_valid(bytes.substr(0, valid), encoding);
    return std::string(bytes);
  }
  iconv_t opened = iconv_open("UTF-8", encoding.c_str());
  if (reinterpret_cast<std::intptr_t>(opened) == -1)
    throw Error(Fault::invalid,
                "this system cannot read the encoding " + encoding + "; `iconv --list` names those it can");
  const std::unique_ptr<void, int (*)(iconv_t)> converter(opened, iconv_close);
  std::string text(4 * bytes.size() + 16, '\0');
  char* from = const_cast<char*>(bytes.data());
  char* to = text.data();
  std::size_t unread = bytes.size();
  std::size_t room = text.size();
  iconv(opened, &from, &unread, &to, &room);
  iconv(opened, nullptr, nullptr, &to, &room);  // some encodings hold a letter back, in case an accent follows
  text.resize(text.size() - room);
  if (unread > 0) throw_not_valid(text, encoding);
  return text;
}

// Without a mark, UTF-16 shows in the zero halves of its spaces and Latin letters.
std::string_view unmarked_utf16(std::string_view bytes) {
  std::array<std::size_t, 2> zeros{};
  for (std::size_t at = 0; at < bytes.size(); ++at) zeros.at(at % 2) += bytes[at] == '\0' ? 1 : 0;
  const auto [fewer, more] = std::ranges::minmax(zeros);
  if (bytes.size() % 2 != 0 || more < 2 + bytes.size() / 20 || fewer * 10 >= more) return {};
  return zeros[0] > zeros[1] ? "UTF-16BE" : "UTF-16LE";
}

std::string guess_encoding(std::string_view bytes) {
  const std::unique_ptr<uchardet, void (*)(uchardet_t)> detector(uchardet_new(), uchardet_delete);
  uchardet_handle_data(detector.get(), bytes.data(), bytes.size());
  uchardet_data_end(detector.get());
  const std::string guess = uchardet_get_charset(detector.get());
  return guess.empty() || guess == "ISO-8859-1" ? "WINDOWS-1252" : guess;
}

bool looks_binary(std::string_view bytes) {
  const auto controls = std::ranges::count_if(bytes, [](char byte) {
    return static_cast<unsigned char>(byte) < ' ' && "\t\n\v\f\r\x1a\x1b"sv.find(byte) == std::string_view::npos;
  });
  return controls > 1 + std::ssize(bytes) / 50 || bytes.starts_with("%PDF-");
}

std::string with_plain_line_ends(std::string_view text) {
  std::string plain;
  plain.reserve(text.size());
  for (std::size_t at = 0; at < text.size(); ++at) {
    // Files that were joined keep their marks.
    if ((plain.empty() || plain.back() == '\n') && text.substr(at).starts_with(kByteOrderMarks[0].first))
      at += 2;
    else if (text[at] == '\0')
      continue;
    else if (text[at] != '\r')
      plain += text[at];
    else if (!text.substr(at + 1).starts_with('\n') && !text.substr(at + 1).starts_with("\r\n"))
      plain += '\n';
  }
  return plain;
}

}  // namespace

std::optional<DecodedText> decode_text(std::string_view bytes, const std::string& encoding) {
  DecodedText decoded;
  std::string known = encoding;
  const auto* const marked =
      std::ranges::find_if(kByteOrderMarks, [&](const auto& mark) { return bytes.starts_with(mark.first); });
  if (marked != kByteOrderMarks.end()) {
    bytes.remove_prefix(marked->first.size());
    known = marked->second;
  }
  if (known.empty()) known = decoded.guess = unmarked_utf16(bytes);
  if (known.empty() && looks_binary(bytes)) return std::nullopt;
  if (known.empty()) known = valid_prefix(bytes) == bytes.size() ? "UTF-8" : decoded.guess = guess_encoding(bytes);
  const std::string text = to_utf8(bytes, known);
  if (looks_binary(text)) return std::nullopt;
  decoded.text = with_plain_line_ends(text);
  return decoded;
}

std::string valid_utf8(std::string_view bytes) {
  std::string text;
  for (std::size_t valid = valid_prefix(bytes); valid < bytes.size(); valid = valid_prefix(bytes)) {
    text.append(bytes.substr(0, valid)).append("\xef\xbf\xbd");
    bytes.remove_prefix(valid + 1);
  }
  return text.append(bytes);
}

bool is_blank(std::string_view text) { return text.find_first_not_of(" \t\r\n\f\v") == std::string_view::npos; }

}  // namespace tercet::agent
