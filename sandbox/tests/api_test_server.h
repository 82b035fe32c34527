#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include <array>

#include "common/error.h"
#include "common/http_server.h"

namespace tercet::sandbox {

inline Deadline patient_deadline() { return Clock::now() + std::chrono::seconds(20); }

inline std::string receive_until(int socket, std::string_view ending) {
  std::string bytes;
  for (char byte = 0; !bytes.ends_with(ending); bytes += byte) receive_all(socket, {&byte, 1}, patient_deadline());
  return bytes;
}

inline std::string receive_to_end(int socket) {
  std::string bytes;
  std::array<char, 4096> block{};
  while (const std::size_t count = receive_some(socket, block, patient_deadline())) bytes.append(block.data(), count);
  return bytes;
}

// An HttpServer on a Unix socket with a name that the kernel chooses, so that no port is opened.
class LocalHttpServer {
 public:
  LocalHttpServer() {
    auto* name = reinterpret_cast<sockaddr*>(&address_);
    checked(bind(listener_.get(), name, sizeof(sa_family_t)), "bind");
    checked(getsockname(listener_.get(), name, &address_size_), "read an address");
    checked(listen(listener_.get(), 16), "listen");
  }
  explicit LocalHttpServer(HttpServer::Handler handler, HttpLimits limits = {}) : LocalHttpServer() {
    start(std::move(handler), limits);
  }

  void start(HttpServer::Handler handler, HttpLimits limits, HttpServer::Encryption encryption = {}) {
    server_.emplace(std::move(listener_), std::move(handler), limits, std::move(encryption));
  }

  Fd send(std::string_view bytes) const {
    Fd client(checked(socket(AF_UNIX, SOCK_STREAM, 0), "make a socket"));
    checked(connect(client.get(), reinterpret_cast<const sockaddr*>(&address_), address_size_), "connect");
    send_all(client.get(), bytes, patient_deadline());
    return client;
  }

  // All that the server says to a client that sends these bytes and no more.
  std::string answer_to(std::string_view bytes) const {
    const Fd client = send(bytes);
    shutdown(client.get(), SHUT_WR);
    return receive_to_end(client.get());
  }

  void stop() { server_.reset(); }

 private:
  Fd listener_{checked(socket(AF_UNIX, SOCK_STREAM, 0), "make a socket")};
  sockaddr_un address_{.sun_family = AF_UNIX};
  socklen_t address_size_ = sizeof address_;
  std::optional<HttpServer> server_;
};

}  // namespace tercet::sandbox
