#include "net/resolver.h"

#include <arpa/inet.h>
#include <netdb.h>

#include <cstring>
#include <fstream>
#include <sstream>

#include "common/error.h"

namespace tercet::sandbox {

std::string choose_resolver(std::string_view resolv_conf) {
  if (resolv_conf.starts_with("\xEF\xBB\xBF")) resolv_conf.remove_prefix(3);
  std::istringstream lines{std::string(resolv_conf)};
  std::string first_ipv6;
  for (std::string line; std::getline(lines, line);) {
    std::string keyword;
    std::string address;
    std::istringstream(line.substr(0, line.find_first_of("#;"))) >> keyword >> address;
    if (keyword != "nameserver") continue;
    if (parse_ipv4(address)) return address == "0.0.0.0" ? "127.0.0.1" : address;
    in6_addr parsed{};
    if (first_ipv6.empty() && inet_pton(AF_INET6, address.substr(0, address.find('%')).c_str(), &parsed) == 1)
      first_ipv6 = address;
  }
  return first_ipv6.empty() ? "127.0.0.1" : first_ipv6;
}

std::string host_resolver() {
  std::ostringstream contents;
  contents << std::ifstream("/etc/resolv.conf").rdbuf();
  return choose_resolver(contents.str());
}

sockaddr_storage name_server_address(const std::string& resolver) {
  const addrinfo numeric{.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV};
  addrinfo* found = nullptr;
  if (getaddrinfo(resolver.c_str(), "53", &numeric, &found) != 0)
    throw Error(Fault::invalid, "cannot use the name server " + resolver + " of /etc/resolv.conf");
  sockaddr_storage address{};
  std::memcpy(&address, found->ai_addr, found->ai_addrlen);
  freeaddrinfo(found);
  return address;
}

std::optional<Ipv4> parse_ipv4(const std::string& text) {
  in_addr address{};
  if (inet_pton(AF_INET, text.c_str(), &address) != 1) return std::nullopt;
  return ntohl(address.s_addr);
}

std::string dotted(Ipv4 address) {
  std::string text;
  for (const int shift : {24, 16, 8, 0}) text += std::to_string(address >> shift & 255) + (shift > 0 ? "." : "");
  return text;
}

std::uint16_t bound_port(const Fd& socket) {
  sockaddr_in address{};
  socklen_t size = sizeof address;
  checked(getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address), &size), "read a socket's port");
  return ntohs(address.sin_port);
}

}  // namespace tercet::sandbox
