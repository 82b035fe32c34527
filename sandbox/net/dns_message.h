#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "net/addresses.h"

namespace tercet::sandbox {

// All that is taken from a guest's query. Whatever else it put there goes no further.
struct DnsQuestion {
  std::uint16_t id = 0;
  std::string name;
  std::uint16_t type = 1;  // an IPv4 address

  // Nothing unless it is a plain query with one question, of the Internet class.
  static std::optional<DnsQuestion> from(std::string_view message);

  std::string query() const;
  std::string no_such_name() const;
  std::string server_failure() const;
  bool is_answered_by(std::string_view message) const;
};

bool is_truncated_answer(std::string_view message);
std::string answer_with_id(std::string message, std::uint16_t id);
// Those of every A record, so also of the names that CNAME records lead to.
std::vector<Ipv4> addresses_in_answer(std::string_view message);

}  // namespace tercet::sandbox
