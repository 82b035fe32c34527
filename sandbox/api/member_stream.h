#pragma once

#include <functional>

#include "cluster/member.h"
#include "protocol/guest_link.h"

namespace tercet::sandbox {

// A connection to another member, for one request. It breaks once `is_lost` says so: a member that is cut off sends
// nothing that would end it.
class MemberStream final : public GuestStream {
 public:
  MemberStream(const Member& member, std::function<bool()> is_lost);  // Fault::unavailable, with nothing sent

  std::optional<std::size_t> read(std::span<char> into, Deadline deadline) override;
  void write(std::string_view bytes, Deadline deadline) override;
  std::size_t write_some(std::string_view bytes, Deadline deadline) override;
  void close_write() override;
  void abort() override;

 private:
  bool await(short events, Deadline deadline) const;

  Fd socket_;
  std::function<bool()> is_lost_;
};

}  // namespace tercet::sandbox
