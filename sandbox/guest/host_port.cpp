#include "guest/host_port.h"

#include <sys/socket.h>

#include <linux/vm_sockets.h>

#include <cstdlib>

#include "common/error.h"
#include "guest/vsock_port.h"

namespace tercet::sandbox::agent {

bool host_uses_vsock() { return secure_getenv(kVsockVariable) != nullptr; }

Fd listen_for_host() {
  Fd listener(checked(socket(AF_VSOCK, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "create a vsock socket"));
  const sockaddr_vm address{.svm_family = AF_VSOCK, .svm_port = kAgentVsockPort, .svm_cid = VMADDR_CID_ANY};
  checked(bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)), "take the vsock port");
  checked(listen(listener.get(), 16), "listen on the vsock port");
  return listener;
}

HostPort::HostPort(Loop& loop, Fd port_or_listener) : loop_(loop) {
  (host_uses_vsock() ? listener_ : port_) = Watched(loop, std::move(port_or_listener));
}

void HostPort::accept_connections() {
  while (listener_) {
    sockaddr_vm peer{};
    socklen_t length = sizeof(peer);
    Fd connection(accept4(listener_.get(), reinterpret_cast<sockaddr*>(&peer), &length, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (!connection) return;
    // Any of the guest's own processes can connect through the loopback, and would be served as root.
    if (peer.svm_cid == VMADDR_CID_HOST) port_ = Watched(loop_, std::move(connection));
  }
}

std::string_view HostPort::read() {
  const std::optional<std::string_view> bytes = port_.read();
  if (listener_ && bytes && bytes->empty()) port_.close();
  return bytes.value_or("");
}

std::size_t HostPort::write(std::string_view bytes) {
  if (!port_) return 0;
  const std::optional<std::size_t> count = port_.write(bytes);
  if (listener_ && !count) port_.close();
  return count.value_or(0);
}

}  // namespace tercet::sandbox::agent
