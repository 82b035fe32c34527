#include "guest/relay.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <thread>

#include "guest/refusal.h"

namespace tercet::sandbox::agent {
namespace {

// Moves bytes both ways between a channel and a socket. Either direction may end before the other.
class Relay : public Task {
 public:
  Relay(Channel& channel, Watched socket) : channel_(channel), socket_(std::move(socket)) {}

  void advance() override {
    if (writing_) {
      const auto written = socket_.write(channel_.input());
      channel_.consume(written.value_or(0));
      if (channel_.input_ended()) shutdown(socket_.get(), SHUT_WR);
      writing_ = written.has_value() && !channel_.input_ended();
    }
    if (const auto bytes = reading_ && channel_.has_room() ? socket_.read() : std::nullopt) {
      reading_ = !bytes->empty();
      if (reading_)
        channel_.send(*bytes);
      else if (errno == 0)
        channel_.end();
      else
        writing_ = false;
    }
    if (!reading_ && !writing_) channel_.close();
  }

 private:
  Channel& channel_;
  Watched socket_;
  bool reading_ = true;
  bool writing_ = true;
};

class Dialer : public Task {
 public:
  Dialer(Loop& loop, Channel& channel, std::uint16_t port, std::uint32_t own_address)
      : loop_(loop), channel_(channel), port_(port), own_address_(own_address) {}

  void advance() override {
    if (!relay_ && connected()) {
      channel_.reply(wire::Done{});
      relay_.emplace(channel_, std::move(socket_));
    }
    if (relay_) relay_->advance();
  }

 private:
  bool connected() {
    if (socket_) {
      if (!socket_.may_write()) return false;
      int error = 0;
      socklen_t size = sizeof error;
      if (getsockopt(socket_.get(), SOL_SOCKET, SO_ERROR, &error, &size) == 0 && error == 0) return true;
      socket_.close();
    }
    while (!socket_) try_next_address();
    return false;
  }

  void try_next_address() {
    const int attempt = attempts_++;
    if (attempt == 1) {
      start_connecting(AF_INET6, sockaddr_in6{AF_INET6, htons(port_), 0, in6addr_loopback, 0});
    } else if (attempt <= 2) {
      const in_addr address{attempt == 0 ? htonl(INADDR_LOOPBACK) : own_address_};
      start_connecting(AF_INET, sockaddr_in{AF_INET, htons(port_), address, {}});
    } else {
      throw wire::Refusal(wire::Problem::other, "nothing listens on port " + std::to_string(port_));
    }
  }

  template <class Address>
  void start_connecting(int family, const Address& address) {
    Fd fd(socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (!fd) return;
    const int on = 1;
    setsockopt(fd.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    if (connect(fd.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0 || errno == EINPROGRESS)
      socket_ = Watched(loop_, std::move(fd));
  }

  Loop& loop_;
  Channel& channel_;
  std::uint16_t port_;
  std::uint32_t own_address_;
  int attempts_ = 0;
  Watched socket_;
  std::optional<Relay> relay_;
};

}  // namespace

std::unique_ptr<Task> dial(Loop& loop, Channel& channel, std::uint16_t port, std::uint32_t own_address) {
  return std::make_unique<Dialer>(loop, channel, port, own_address);
}

std::unique_ptr<Task> run_on_thread(Loop& loop, Channel& channel, std::function<void(int socket)> work) {
  std::array<int, 2> ends{};
  checked(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()), "create a socket");
  Fd ours(ends[0]);
  Fd theirs(ends[1]);
  fcntl(ours.get(), F_SETFL, O_NONBLOCK);
  auto relay = std::make_unique<Relay>(channel, Watched(loop, std::move(ours)));
  std::thread([socket = std::move(theirs), work = std::move(work)] {
    try {
      work(socket.get());
    } catch (const std::exception& error) {
      const std::string failure = wire::pack_reply(to_failure(error));
      send(socket.get(), failure.data(), failure.size(), MSG_NOSIGNAL);
    }
  }).detach();
  return relay;
}

}  // namespace tercet::sandbox::agent
