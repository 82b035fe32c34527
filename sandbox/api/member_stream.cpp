#include "api/member_stream.h"

#include <poll.h>
#include <sys/socket.h>

#include "common/error.h"
#include "tls/tls.h"

namespace tercet::sandbox {

MemberStream::MemberStream(const Member& member, std::function<bool()> is_lost) : is_lost_(std::move(is_lost)) {
  socket_ = connect_to_member(member.address);
  if (!member.fingerprint.empty())
    socket_ = connect_tls(std::move(socket_), member.fingerprint, Clock::now() + std::chrono::seconds(10));
}

bool MemberStream::await(short events, Deadline deadline) const {
  while (!wait_for(socket_.get(), events, std::min(deadline, Clock::now() + std::chrono::seconds(1)))) {
    if (is_lost_()) throw Error(Fault::unavailable, "it has lost its lease");
    if (Clock::now() >= deadline) return false;
  }
  return true;
}

std::optional<std::size_t> MemberStream::read(std::span<char> into, Deadline deadline) {
  return await(POLLIN, deadline) ? std::optional(receive_some(socket_.get(), into, kNoDeadline)) : std::nullopt;
}

std::size_t MemberStream::write_some(std::string_view bytes, Deadline deadline) {
  while (await(POLLOUT, deadline)) {
    const ssize_t count = send(socket_.get(), bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (count >= 0) return count;
    if (errno != EAGAIN && errno != EINTR) throw Error(Fault::unavailable, "the connection has broken");
  }
  return 0;
}

void MemberStream::write(std::string_view bytes, Deadline deadline) {
  while (!bytes.empty()) {
    const std::size_t count = write_some(bytes, deadline);
    if (count == 0) throw Error(Fault::unavailable, "it reads nothing");
    bytes.remove_prefix(count);
  }
}

void MemberStream::close_write() { shutdown(socket_.get(), SHUT_WR); }
void MemberStream::abort() { shutdown(socket_.get(), SHUT_RDWR); }

}  // namespace tercet::sandbox
