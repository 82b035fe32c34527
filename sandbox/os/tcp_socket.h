#pragma once

#include <sys/socket.h>

#include <string>

#include "common/fd.h"

namespace tercet::sandbox {

// To the first of the host's addresses that answers. Fault::unavailable if none does.
Fd connect_by_name(const std::string& host, const std::string& port, int type, Deadline deadline);

// Of HOST or HOST:PORT, by its spelling.
inline bool is_loopback(const std::string& address) {
  return address.starts_with("127.") || address.starts_with("[::1]") || (address + ':').starts_with("localhost:");
}

}  // namespace tercet::sandbox
