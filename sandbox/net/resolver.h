#pragma once

#include <sys/socket.h>

#include <optional>
#include <string>
#include <string_view>

#include "common/fd.h"
#include "net/addresses.h"

namespace tercet::sandbox {

// The first IPv4 name server in a resolv.conf, which is libslirp's choice too; else the first IPv6 one; else the
// loopback, as for the C library.
std::string choose_resolver(std::string_view resolv_conf);
std::string host_resolver();
sockaddr_storage name_server_address(const std::string& resolver);

std::optional<Ipv4> parse_ipv4(const std::string& text);
std::string dotted(Ipv4 address);
std::uint16_t bound_port(const Fd& socket);

}  // namespace tercet::sandbox
