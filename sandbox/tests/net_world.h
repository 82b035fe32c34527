#pragma once

#include <gtest/gtest.h>
#include <sys/socket.h>

#include <memory>
#include <string>
#include <thread>

#include "common/fd.h"
#include "net/network.h"
#include "net/stop_signal.h"

namespace tercet::sandbox {

inline constexpr const char* kHost = "192.0.2.1";         // the stand-in host's address
inline constexpr const char* kFarServer = "203.0.113.9";  // beyond its router

// Socket calls as some machine makes them.
struct WorldHost {
  int network_namespace = -1;
  decltype(&::connect) connect = ::connect;
  decltype(&::send) send = ::send;
  decltype(&::recv) recv = ::recv;
  decltype(&::sendto) sendto = ::sendto;
  decltype(&::recvfrom) recvfrom = ::recvfrom;
  bool like_libslirp = false;  // which rewrites the gateway's and the resolver's addresses

  Fd socket(int type, int protocol = 0) const;
  Fd dial(const std::string& address, int port) const;  // none if it fails
  bool send_datagram(const Fd& from, const std::string& address, int port, std::string_view bytes = "?") const;
  bool receives_datagram(const Fd& at) const;
  void run(const std::string& script) const;
  std::string output_of(const std::string& script) const;
};

// Listens on TCP and UDP.
struct Service {
  Service(const WorldHost& machine, const std::string& address, int number);

  Fd accept() const;
  // A full exchange with this very service, at the address that the client knows it by.
  bool answers_tcp(const WorldHost& client, const std::string& address) const;
  bool answers_udp(const WorldHost& client, const std::string& address) const;

  int port;
  Fd tcp;
  Fd udp;
};

// Plays a guest. On a tap it is this kernel's network stack in a namespace of its own; in user mode it makes the calls
// that libslirp would, through the guard.
class PlayedGuest : public WorldHost {
 public:
  explicit PlayedGuest(const NetworkPlug& plug, const std::string& address = "198.18.7.7");
  ~PlayedGuest();

 private:
  Fd namespace_;
  Fd device_;
  void* guard_ = nullptr;
  StopSignal stop_signal_;
  std::jthread cable_;
};

// Moves the test into a stand-in host, whose only link leads to a stand-in internet, which has no other.
class NetworkWorld : public testing::Test {
 protected:
  void SetUp() override;
  void TearDown() override;

  std::unique_ptr<Network> open(const NetworkOptions& options, const std::string& server = "a") const;
  // A machine behind the host's link `link`. The host is SUBNET.1 and it is SUBNET.2.
  WorldHost attach(const std::string& link, const std::string& subnet);
  // A container behind a bridge, at 172.17.0.2, whose port 80 the host publishes as 8080.
  WorldHost start_container();
  void use_resolver(const std::string& address) const;

  std::filesystem::path folder_;
  WorldHost host_;
  WorldHost internet_;

 private:
  std::vector<Fd> namespaces_;
};

bool eventually(const std::function<bool()>& condition);
bool arrives(const Fd& socket);  // something to read, within a short time

}  // namespace tercet::sandbox
