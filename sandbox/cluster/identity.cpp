#include "cluster/identity.h"

#include <netdb.h>
#include <spdlog/spdlog.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>

#include "common/sha256.h"
#include "common/text.h"
#include "manager/services.h"
#include "os/tcp_socket.h"

namespace tercet::sandbox {
namespace {

// Connecting a datagram socket sends nothing.
std::string address_facing(const std::string& host) {
  const Fd probe = connect_by_name(host, "9", SOCK_DGRAM, Clock::now() + std::chrono::seconds(1));
  sockaddr_storage own{};
  socklen_t size = sizeof own;
  checked(getsockname(probe.get(), reinterpret_cast<sockaddr*>(&own), &size), "read a socket's address");
  std::array<char, NI_MAXHOST> text{};
  getnameinfo(reinterpret_cast<sockaddr*>(&own), size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return own.ss_family == AF_INET6 ? '[' + std::string(text.data()) + ']' : text.data();
}

}  // namespace

std::string member_id_of(const std::filesystem::path& state) {
  const std::filesystem::path file = state / kMemberFile;
  if (!std::filesystem::exists(file)) replace_file(file, to_hex(random_bytes(16)) + '\n');
  struct stat status{};
  checked(stat(file.c_str(), &status), "examine the state folder");
  return sha256_hex(read_file(file) + read_file("/proc/sys/kernel/random/boot_id") + std::to_string(status.st_dev) +
                    ' ' + std::to_string(status.st_ino))
      .substr(0, kMemberIdDigits);
}

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::string advertised_address(const FleetOptions& options, const std::string& etcd_host) {
  const std::string port = ':' + std::to_string(options.listening_port);
  if (const std::string& given = options.advertise; !given.empty()) {
    const std::size_t colon = given.find(':', given.starts_with('[') ? given.find(']') : 0);
    const bool has_port = colon != std::string::npos;
    if (given.find_first_of("/ ") != std::string::npos || colon == 0 ||
        (given.starts_with('[') && given.find(']') == std::string::npos) ||
        (has_port && parse_integer<std::uint16_t>(given.substr(colon + 1)).value_or(0) == 0))
      throw Error(Fault::invalid, "--advertise takes HOST or HOST:PORT, with an IPv6 address in brackets");
    if (const std::string host = given.substr(0, colon); host == "0.0.0.0" || host == "[::]")
      throw Error(Fault::invalid, "the other members cannot connect to " + host +
                                      ": leave --advertise out, or give this host's address");
    return has_port ? given : given + port;
  }
  if (options.listening_host != "0.0.0.0" && options.listening_host != "[::]") return options.listening_host + port;
  const std::string facing = address_facing(etcd_host);
  return (is_loopback(facing) ? host_name() : facing) + port;
}

// Behind a NAT, others may reach what this host cannot.
void warn_unless_reachable(const std::string& address) try { connect_to_member(address); } catch (const Error& error) {
  spdlog::warn("the other members are told an address that fails from here, so check --advertise: {}", error.what());
}

}  // namespace tercet::sandbox
