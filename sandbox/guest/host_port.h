#pragma once

#include <cstddef>
#include <string_view>

#include "guest/loop.h"

namespace tercet::sandbox::agent {

bool host_uses_vsock();
Fd listen_for_host();

// The way to the host: a serial port, or the newest connection that the host has made to a vsock port.
class HostPort {
 public:
  HostPort(Loop& loop, Fd port_or_listener);

  void accept_connections();
  // Empty if nothing has come, and 0 if nothing can go. That no host is there means nothing to the caller.
  std::string_view read();
  std::size_t write(std::string_view bytes);

 private:
  Loop& loop_;
  Watched listener_;
  Watched port_;
};

}  // namespace tercet::sandbox::agent
