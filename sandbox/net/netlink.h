#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/fd.h"

struct nlmsghdr;

namespace tercet::sandbox {

template <class Value>
std::string_view bytes_of(const Value& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

class NetlinkMessage {
 public:
  // `header` is the fixed part that comes before the attributes.
  NetlinkMessage(int type, int flags, std::string_view header);

  NetlinkMessage& header(std::string_view bytes);
  NetlinkMessage& put(int type, std::string_view bytes);
  NetlinkMessage& text(int type, const std::string& text) { return put(type, {text.c_str(), text.size() + 1}); }
  NetlinkMessage& number(int type, std::uint32_t value) { return put(type, bytes_of(value)); }
  NetlinkMessage& big_endian(int type, std::uint32_t value);
  // Until end(), attributes go inside this one.
  NetlinkMessage& begin(int type);
  NetlinkMessage& end();

 private:
  friend class Netlink;
  nlmsghdr* start(std::size_t room_for = 0);

  std::vector<char> buffer_;
  std::vector<std::size_t> open_attributes_;
};

// A view of a run of attributes. One that is missing reads as empty, or as zero.
class NetlinkAttributes {
 public:
  explicit NetlinkAttributes(std::string_view bytes) : bytes_(bytes) {}

  std::string_view bytes(int type) const;
  NetlinkAttributes inside(int type) const { return NetlinkAttributes(bytes(type)); }
  std::string text(int type) const;
  std::uint32_t number(int type) const;
  std::uint32_t big_endian(int type) const;

 private:
  std::string_view bytes_;
};

template <class Value>
Value value_from(std::string_view bytes) {
  Value value{};
  bytes.copy(reinterpret_cast<char*>(&value), sizeof value);
  return value;
}

template <class Header>
NetlinkAttributes attributes_after(std::string_view reply) {
  static_assert(sizeof(Header) % 4 == 0, "attributes start at a multiple of 4");
  return NetlinkAttributes(reply.substr(sizeof(Header)));
}

// A socket to the kernel, for ever in the network namespace of the thread that made it. Not thread-safe.
class Netlink {
 public:
  using Replies = std::vector<std::string>;

  explicit Netlink(int protocol);

  // One of the messages must ask for an acknowledgement or a dump. Nothing, with errno set, if the kernel refuses.
  std::optional<Replies> try_request(std::vector<NetlinkMessage> messages);
  // A refusal throws "cannot STEP: ...".
  Replies request(const NetlinkMessage& message, const char* step);

 private:
  Fd socket_;
  std::uint32_t sequence_ = 0;
};

}  // namespace tercet::sandbox
