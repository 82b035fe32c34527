#pragma once

#include <netinet/in.h>

#include <cstdint>
#include <list>
#include <string>
#include <thread>

#include "common/fd.h"
#include "net/addresses.h"
#include "net/stop_signal.h"

namespace tercet::sandbox {

// Passes guests' DNS traffic, unread, to a resolver that address translation cannot reach: an IPv6 one, or a stub on
// the loopback. (systemd-resolved's answers only packets that came over the loopback.)
class DnsRelay {
 public:
  static constexpr Ipv4 kAddress = ipv4(127, 198, 19, 2);

  explicit DnsRelay(const std::string& resolver);

  std::uint16_t udp_port() const;
  std::uint16_t tcp_port() const;

 private:
  struct Exchange {
    sockaddr_in asker;
    Fd client;  // none for UDP
    Fd resolver;
    Deadline deadline;
    bool connected = false;
  };

  void serve(const std::stop_token& stop);
  Exchange* begin_exchange(const sockaddr_in& asker, Fd client);
  void take_query();
  void take_connection();
  bool advance(Exchange& exchange, bool client_ready, bool resolver_ready);  // false once it is over

  sockaddr_storage resolver_{};
  Fd udp_;
  Fd tcp_;
  std::list<Exchange> exchanges_;
  std::string buffer_ = std::string(65536, '\0');
  StopSignal stop_signal_;
  std::jthread thread_;
};

}  // namespace tercet::sandbox
