#include "net/netlink.h"

#include <arpa/inet.h>
#include <libmnl/libmnl.h>

#include <cerrno>

#include "common/error.h"

namespace tercet::sandbox {
namespace {

constexpr std::size_t kLongestDatagram = 32768;  // the kernel's limit for a part of a dump
constexpr int kDumpAttempts = 20;

// Returns 0, the kernel's error, or EINTR if what it dumped was changing.
int receive_replies(int socket, std::uint32_t sequence, Netlink::Replies& replies) {
  std::string datagram(kLongestDatagram, '\0');
  int outcome = 0;
  for (;;) {
    int left = static_cast<int>(receive_some(socket, datagram, Clock::now() + std::chrono::seconds(30)));
    for (const auto* reply = reinterpret_cast<const nlmsghdr*>(datagram.data()); mnl_nlmsg_ok(reply, left);
         reply = mnl_nlmsg_next(reply, &left)) {
      if (reply->nlmsg_seq != sequence) continue;
      const std::string_view payload(static_cast<const char*>(mnl_nlmsg_get_payload(reply)),
                                     mnl_nlmsg_get_payload_len(reply));
      if ((reply->nlmsg_flags & NLM_F_DUMP_INTR) != 0) outcome = EINTR;
      if (reply->nlmsg_type == NLMSG_ERROR || reply->nlmsg_type == NLMSG_DONE)
        return value_from<int>(payload) < 0 ? -value_from<int>(payload) : outcome;
      replies.emplace_back(payload);
    }
  }
}

}  // namespace

NetlinkMessage::NetlinkMessage(int type, int flags, std::string_view header) : buffer_(sizeof(nlmsghdr)) {
  nlmsghdr* message = mnl_nlmsg_put_header(buffer_.data());
  message->nlmsg_type = type;
  message->nlmsg_flags = NLM_F_REQUEST | flags;
  this->header(header);
}

nlmsghdr* NetlinkMessage::start(std::size_t room_for) {
  buffer_.resize(buffer_.size() + MNL_ALIGN(room_for));
  return reinterpret_cast<nlmsghdr*>(buffer_.data());
}

NetlinkMessage& NetlinkMessage::header(std::string_view bytes) {
  bytes.copy(static_cast<char*>(mnl_nlmsg_put_extra_header(start(bytes.size()), bytes.size())), bytes.size());
  return *this;
}

NetlinkMessage& NetlinkMessage::put(int type, std::string_view bytes) {
  mnl_attr_put(start(sizeof(nlattr) + bytes.size()), type, bytes.size(), bytes.data());
  return *this;
}

NetlinkMessage& NetlinkMessage::big_endian(int type, std::uint32_t value) { return number(type, htonl(value)); }

NetlinkMessage& NetlinkMessage::begin(int type) {
  open_attributes_.push_back(buffer_.size());
  mnl_attr_nest_start(start(sizeof(nlattr)), type);
  return *this;
}

NetlinkMessage& NetlinkMessage::end() {
  mnl_attr_nest_end(start(), reinterpret_cast<nlattr*>(&buffer_[open_attributes_.back()]));
  open_attributes_.pop_back();
  return *this;
}

std::string_view NetlinkAttributes::bytes(int type) const {
  if (bytes_.empty()) return {};
  const char* end = bytes_.data() + bytes_.size();
  for (const auto* attribute = reinterpret_cast<const nlattr*>(bytes_.data());
       mnl_attr_ok(attribute, static_cast<int>(end - reinterpret_cast<const char*>(attribute)));
       attribute = mnl_attr_next(attribute)) {
    if (std::cmp_equal(mnl_attr_get_type(attribute), type))
      return {static_cast<const char*>(mnl_attr_get_payload(attribute)), mnl_attr_get_payload_len(attribute)};
  }
  return {};
}

std::string NetlinkAttributes::text(int type) const {
  const std::string_view value = bytes(type);
  return std::string(value.substr(0, value.find('\0')));
}

std::uint32_t NetlinkAttributes::number(int type) const { return value_from<std::uint32_t>(bytes(type)); }

std::uint32_t NetlinkAttributes::big_endian(int type) const { return ntohl(number(type)); }

Netlink::Netlink(int protocol)
    : socket_(checked(socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, protocol), "open a netlink socket")) {}

std::optional<Netlink::Replies> Netlink::try_request(std::vector<NetlinkMessage> messages) {
  int error = EINTR;
  for (int attempt = 0; error == EINTR && attempt < kDumpAttempts; ++attempt) {
    ++sequence_;
    std::string datagram;
    for (NetlinkMessage& message : messages) {
      message.start()->nlmsg_seq = sequence_;
      datagram.append(message.buffer_.data(), message.buffer_.size());
    }
    checked(send(socket_.get(), datagram.data(), datagram.size(), 0), "send a netlink message");
    Replies replies;
    error = receive_replies(socket_.get(), sequence_, replies);
    if (error == 0) return replies;
  }
  errno = error;
  return std::nullopt;
}

Netlink::Replies Netlink::request(const NetlinkMessage& message, const char* step) {
  auto replies = try_request({message});
  if (!replies) throw_errno(step);
  return std::move(*replies);
}

}  // namespace tercet::sandbox
