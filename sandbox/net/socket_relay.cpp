#include "net/socket_relay.h"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <tuple>
#include <utility>

namespace tercet::sandbox {
namespace {

struct RelayedDirection {
  int from;
  int to;
  std::string pending;
  bool ended = false;
  bool failed = false;  // the sink takes no more

  short source_events() const { return !ended && pending.empty() ? POLLIN : 0; }
  short sink_events() const { return pending.empty() ? 0 : POLLOUT; }

  // False if the source broke. A sink that takes no more may still have an answer on its way.
  bool advance() {
    if (source_events() != 0) {
      std::array<char, 65536> block;
      const ssize_t count = recv(from, block.data(), block.size(), 0);
      if (count < 0) return errno == EAGAIN;
      pending.assign(block.data(), count);
      ended = count == 0;
      if (ended) shutdown(to, SHUT_WR);
    }
    if (pending.empty()) return true;
    if (const ssize_t count = send(to, pending.data(), pending.size(), MSG_NOSIGNAL); count >= 0) {
      pending.erase(0, count);
    } else if (errno != EAGAIN) {
      pending.clear();
      ended = failed = true;
    }
    return true;
  }
};

pollfd relay_wait(const RelayedDirection& leaving, const RelayedDirection& arriving) {
  const auto events = static_cast<short>(leaving.source_events() | arriving.sink_events());
  return {events != 0 ? leaving.from : -1, events, 0};
}

}  // namespace

bool relay_sockets(int client, int server, std::string opening, int stop) {
  RelayedDirection out{client, server, std::move(opening)};
  RelayedDirection back{server, client};
  while (!out.ended || !back.ended) {
    std::array waits{relay_wait(out, back), relay_wait(back, out), pollfd{stop, POLLIN, 0}};
    poll(waits.data(), waits.size(), -1);
    if (waits[2].revents != 0 || !out.advance() || !back.advance() || back.failed) return false;
  }
  return true;
}

void reset_connection(int socket) {
  const sockaddr nowhere{.sa_family = AF_UNSPEC};
  std::ignore = connect(socket, &nowhere, sizeof nowhere);
}

}  // namespace tercet::sandbox
