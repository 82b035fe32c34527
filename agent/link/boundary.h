#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tercet::agent {

using IpAddress = std::array<std::uint8_t, 16>;  // IPv4 is mapped into IPv6

// An http or https URL, as libcurl reads it. Anything else is Fault::invalid.
struct Url {
  explicit Url(const std::string& written);
  Url resolve(const std::string& reference) const;
  std::string origin() const;  // scheme://host:port, which holds no secret and so may be shown

  std::string text;
  std::string scheme;
  std::string host;  // in lower case; an IPv6 address is in brackets
  std::uint16_t port = 0;
  std::string path;
};

// Whether a host, as a URL spells it, is this machine.
bool is_loopback(const std::string& host);

// The hosts that a deployment may talk to.
class Boundary {
 public:
  // An entry is a name, "*.suffix", an address or "*", each with an optional ":port", or a range such as
  // "10.0.0.0/8". Anything else is Fault::invalid. Loopback is always inside.
  Boundary() = default;
  explicit Boundary(const std::vector<std::string>& entries);

  // Fault::invalid, naming `role` ("the model") and the host, if the URL is outside. Nothing is looked up, so a name
  // is inside only by its name, wherever it may point.
  void require(std::string_view role, const std::string& url) const;
  bool admits(const Url& url) const;

 private:
  struct Name {
    std::string pattern;
    std::optional<std::uint16_t> port;
  };
  struct Range {
    IpAddress first;
    int bits;
    std::optional<std::uint16_t> port;
  };

  void add(const std::string& entry);

  std::vector<Name> names_;
  std::vector<Range> ranges_;
};

}  // namespace tercet::agent
