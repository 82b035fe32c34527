#include "os/tcp_socket.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>

#include <memory>
#include <system_error>

#include "common/error.h"

namespace tercet::sandbox {

Fd connect_by_name(const std::string& host, const std::string& port, int type, Deadline deadline) {
  const std::string name = host.starts_with('[') ? host.substr(1, host.size() - 2) : host;
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = type};
  addrinfo* found = nullptr;
  if (const int code = getaddrinfo(name.c_str(), port.c_str(), &hints, &found); code != 0)
    throw Error(Fault::unavailable, "cannot find " + host + ": " + gai_strerror(code));
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);

  int cause = 0;
  for (const addrinfo* address = found; address != nullptr; address = address->ai_next) {
    Fd end(socket(address->ai_family, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    cause = end && connect(end.get(), address->ai_addr, address->ai_addrlen) == 0 ? 0 : errno;
    if (socklen_t size = sizeof cause; cause == EINPROGRESS) {
      cause = ETIMEDOUT;
      if (wait_for(end.get(), POLLOUT, deadline)) getsockopt(end.get(), SOL_SOCKET, SO_ERROR, &cause, &size);
    }
    if (cause != 0) continue;
    if (const int on = 1; type == SOCK_STREAM) setsockopt(end.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    return end;
  }
  throw Error(Fault::unavailable, "cannot reach " + host + ':' + port + ": " + std::system_category().message(cause));
}

}  // namespace tercet::sandbox
