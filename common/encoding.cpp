#include "common/encoding.h"

#include <openssl/evp.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <ctime>

#include "common/error.h"
#include "common/fd.h"

namespace tercet {
namespace {

char lower_letter(char letter) { return letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter + 32) : letter; }

bool is_decimal_digit(char letter) { return letter >= '0' && letter <= '9'; }

std::string decode_query_text(std::string_view text) {
  std::string spaced(text);
  std::ranges::replace(spaced, '+', ' ');
  return percent_decode(spaced);
}

}  // namespace

std::string lower_case(std::string_view text) {
  std::string lower(text);
  std::ranges::transform(lower, lower.begin(), lower_letter);
  return lower;
}

bool equal_in_any_case(std::string_view left, std::string_view right) {
  return std::ranges::equal(left, right, {}, lower_letter, lower_letter);
}

std::string_view trim_space(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  const std::size_t first = text.find_first_not_of(kSpace);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kSpace) + 1 - first);
}

std::vector<std::string_view> split_text(std::string_view text, char separator) {
  std::vector<std::string_view> pieces;
  for (;;) {
    const std::size_t end = text.find(separator);
    pieces.push_back(text.substr(0, end));
    if (end == std::string_view::npos) return pieces;
    text.remove_prefix(end + 1);
  }
}

std::string percent_encode(std::string_view text) {
  std::string encoded;
  for (const char letter : text) {
    const char lower = lower_letter(letter);
    if ((lower >= 'a' && lower <= 'z') || is_decimal_digit(letter) || letter == '-' || letter == '_')
      encoded += letter;
    else
      encoded += '%' + to_hex({&letter, 1});
  }
  return encoded;
}

std::string percent_decode(std::string_view text) {
  std::string decoded;
  for (std::size_t at = 0; at < text.size(); ++at) {
    unsigned char byte = 0;
    const char* digits = text.data() + at + 1;
    if (text[at] == '%' && at + 2 < text.size() && std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2) {
      decoded += static_cast<char>(byte);
      at += 2;
    } else {
      decoded += text[at];
    }
  }
  return decoded;
}

std::vector<std::pair<std::string, std::string>> parse_query(std::string_view query) {
  std::vector<std::pair<std::string, std::string>> fields;
  for (const std::string_view field : split_text(query, '&')) {
    if (field.empty()) continue;
    const std::size_t equals = field.find('=');
    fields.emplace_back(decode_query_text(field.substr(0, equals)),
                        equals == std::string_view::npos ? "" : decode_query_text(field.substr(equals + 1)));
  }
  return fields;
}

std::string base64_decode(std::string_view text) {
  for (int padding = 0; padding < 2 && text.ends_with('='); ++padding) text.remove_suffix(1);
  std::string standard(text);
  for (const auto& [url_safe, usual] : {std::pair{'-', '+'}, std::pair{'_', '/'}}) {
    for (auto at = standard.find(url_safe); at != std::string::npos; at = standard.find(url_safe, at))
      standard[at] = usual;
  }
  standard.append((4 - text.size() % 4) % 4, '=');
  std::string bytes(standard.size() / 4 * 3, '\0');
  const int count =
      EVP_DecodeBlock(reinterpret_cast<unsigned char*>(bytes.data()),
                      reinterpret_cast<const unsigned char*>(standard.data()), static_cast<int>(standard.size()));
  if (std::cmp_not_equal(count, bytes.size()) || text.size() % 4 == 1 || text.find('=') != std::string_view::npos)
    throw Error(Fault::invalid, "a value is not base64");
  bytes.resize(text.size() * 3 / 4);
  return bytes;
}

std::string rfc3339(std::chrono::system_clock::time_point time) {
  const auto seconds = std::chrono::floor<std::chrono::seconds>(time);
  const std::time_t since_epoch = seconds.time_since_epoch().count();
  std::tm parts{};
  gmtime_r(&since_epoch, &parts);
  std::array<char, 32> text{};
  const std::size_t length = std::strftime(text.data(), text.size(), "%Y-%m-%dT%H:%M:%S.", &parts);
  const auto micros = std::chrono::floor<std::chrono::microseconds>(time - seconds).count();
  return std::string(text.data(), length) + std::to_string(1'000'000 + micros).substr(1) + 'Z';
}

std::optional<std::chrono::system_clock::time_point> parse_rfc3339(const std::string& text) {
  std::tm parts{};
  const char* rest = strptime(text.c_str(), "%Y-%m-%dT%H:%M:%S", &parts);
  if (rest == nullptr) return std::nullopt;
  std::chrono::nanoseconds fraction{};
  if (*rest == '.') {
    std::chrono::nanoseconds unit = std::chrono::seconds(1);
    while (is_decimal_digit(*++rest)) fraction += (unit /= 10) * (*rest - '0');
  }
  std::tm zone{};
  rest = strptime(rest, "%z", &zone);
  if (rest == nullptr || *rest != '\0') return std::nullopt;
  // The clock's 64 bits of nanoseconds reach from 1678 to 2262.
  const std::time_t seconds = std::clamp<std::time_t>(timegm(&parts) - zone.tm_gmtoff, 0, 9'000'000'000);
  return std::chrono::system_clock::from_time_t(seconds) + fraction;
}

}  // namespace tercet
