#include "link/boundary.h"

#include <arpa/inet.h>
#include <curl/curl.h>

#include <algorithm>
#include <memory>

#include "common/encoding.h"
#include "common/error.h"

namespace tercet::agent {
namespace {

constexpr int kMappedBits = 96;

using UrlHandle = std::unique_ptr<CURLU, decltype(&curl_url_cleanup)>;

std::string url_part(const UrlHandle& url, CURLUPart which, unsigned flags = 0) {
  char* part = nullptr;
  if (curl_url_get(url.get(), which, &part, flags) != CURLUE_OK) return "";
  std::string copy = part;
  curl_free(part);
  return copy;
}

void apply_url(const UrlHandle& url, const std::string& written) {
  const CURLUcode code = written.find('\0') != std::string::npos
                             ? CURLUE_MALFORMED_INPUT
                             : curl_url_set(url.get(), CURLUPART_URL, written.c_str(), CURLU_NON_SUPPORT_SCHEME);
  const std::string scheme = url_part(url, CURLUPART_SCHEME);
  if (code == CURLUE_OK && (scheme == "http" || scheme == "https")) return;
  const bool other_scheme = code == CURLUE_OK || written.find("://") == std::string::npos;
  // What comes before an @ may be a password.
  throw Error(Fault::invalid, "\"" + written.substr(written.rfind('@') + 1, 200) + "\" is not a usable URL: " +
                                  (other_scheme ? "it must start with http:// or https://" : curl_url_strerror(code)));
}

std::optional<IpAddress> parse_address(std::string host) {
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  IpAddress address{};
  if (inet_pton(AF_INET6, host.c_str(), address.data()) == 1) return address;
  address = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xFF, 0xFF};
  if (inet_pton(AF_INET, host.c_str(), &address[12]) == 1) return address;
  return std::nullopt;
}

bool share_prefix(const IpAddress& left, const IpAddress& right, int bits) {
  for (int bit = 0; bit < bits; ++bit)
    if (((left.at(bit / 8) ^ right.at(bit / 8)) & (0x80 >> bit % 8)) != 0) return false;
  return true;
}

std::string_view without_root_dot(std::string_view name) {
  return name.ends_with('.') ? name.substr(0, name.size() - 1) : name;
}

bool is_name_pattern(std::string_view pattern) {
  if (pattern == "*") return true;
  if (pattern.starts_with("*.")) pattern.remove_prefix(2);
  const auto usable = [](unsigned char letter) {
    return (letter >= 'a' && letter <= 'z') || (letter >= '0' && letter <= '9') || letter == '-' || letter == '_' ||
           letter >= 0x80;
  };
  const std::vector<std::string_view> labels = split_text(pattern, '.');
  // A last label of digits is a mistyped address.
  return !parse_integer(labels.back()) && std::ranges::all_of(labels, [&](std::string_view label) {
    return !label.empty() && std::ranges::all_of(label, usable);
  });
}

}  // namespace

Url::Url(const std::string& written) {
  const UrlHandle url(curl_url(), curl_url_cleanup);
  apply_url(url, written);
  text = url_part(url, CURLUPART_URL);
  scheme = url_part(url, CURLUPART_SCHEME);
  host = lower_case(url_part(url, CURLUPART_HOST));
  port = parse_integer<std::uint16_t>(url_part(url, CURLUPART_PORT, CURLU_DEFAULT_PORT)).value_or(0);
  path = url_part(url, CURLUPART_PATH);
}

Url Url::resolve(const std::string& reference) const {
  const UrlHandle url(curl_url(), curl_url_cleanup);
  apply_url(url, text);
  apply_url(url, reference);
  return Url(url_part(url, CURLUPART_URL));
}

std::string Url::origin() const { return scheme + "://" + host + ':' + std::to_string(port); }

bool is_loopback(const std::string& host) {
  if (host == "localhost" || host.ends_with(".localhost")) return true;  // libcurl never asks DNS for these
  const auto address = parse_address(host);
  return address && (address == parse_address("::1") ||
                     share_prefix(*address, parse_address("127.0.0.0").value_or(IpAddress{}), kMappedBits + 8));
}

Boundary::Boundary(const std::vector<std::string>& entries) {
  for (const std::string& entry : entries) add(lower_case(trim_space(entry)));
}

void Boundary::add(const std::string& entry) {
  const auto wrong = [&](const std::string& why) {
    return Error(Fault::invalid, "the boundary's entry \"" + entry + "\" " + why);
  };
  if (entry.find("://") != std::string::npos) throw wrong("is a URL: give its HOST or HOST:PORT");
  if (const std::size_t slash = entry.find('/'); slash != std::string::npos) {
    const auto first = parse_address(entry.substr(0, slash));
    const int skipped = entry.find(':') == std::string::npos ? kMappedBits : 0;
    const auto bits = parse_integer<std::uint8_t>(entry.substr(slash + 1));
    if (!first || !bits || skipped + *bits > 128) throw wrong("is not a range such as 10.0.0.0/8");
    ranges_.push_back({*first, skipped + *bits, std::nullopt});
    return;
  }
  std::string host = entry;
  std::optional<std::uint16_t> port;
  if (const std::size_t colon = entry.rfind(':'); colon != std::string::npos && !parse_address(entry)) {
    host.resize(colon);
    port = parse_integer<std::uint16_t>(entry.substr(colon + 1));
    if (!port) throw wrong("has no port from 0 to 65535 after its colon");
  }
  if (const auto address = parse_address(host))
    ranges_.push_back({*address, 128, port});
  else if (is_name_pattern(without_root_dot(host)))
    names_.push_back({std::string(without_root_dot(host)), port});
  else
    throw wrong("is not HOST, HOST:PORT, *.DOMAIN or a range such as 10.0.0.0/8");
}

bool Boundary::admits(const Url& url) const {
  // Servers print 0.0.0.0 as their address, and a connection to it stays on this machine.
  if (is_loopback(url.host) || url.host == "0.0.0.0") return true;
  const std::string_view host = without_root_dot(url.host);
  const auto address = parse_address(url.host);
  const auto names_it = [&](const Name& name) {
    return name.port.value_or(url.port) == url.port &&
           (name.pattern.starts_with('*') ? host.ends_with(name.pattern.substr(1)) : host == name.pattern);
  };
  const auto holds_it = [&](const Range& range) {
    return address && range.port.value_or(url.port) == url.port && share_prefix(*address, range.first, range.bits);
  };
  return std::ranges::any_of(names_, names_it) || std::ranges::any_of(ranges_, holds_it);
}

void Boundary::require(std::string_view role, const std::string& url) const {
  const Url parsed = [&] {
    try {
      return Url(url);
    } catch (const Error& error) {
      throw Error(Fault::invalid, std::string(role) + ": " + error.what());
    }
  }();
  if (!admits(parsed))
    throw Error(Fault::invalid, std::string(role) + " at " + parsed.origin() + " is outside the boundary; if it " +
                                    "belongs inside, add \"" + parsed.host + "\" to `allow` under [boundary]");
}

}  // namespace tercet::agent
