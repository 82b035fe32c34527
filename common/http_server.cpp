#include "common/http_server.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>

#include "common/encoding.h"
#include "common/error.h"
#include "common/json.h"

namespace tercet {
namespace {

void set_socket_option(int socket, int level, int name, int value) {
  setsockopt(socket, level, name, &value, sizeof value);
}

// For a client with no request to answer. Never waits.
void turn_away(int client, const HttpError& error) {
  const std::string body = error_json(error);
  const HttpHeaders headers = {
      {"Content-Type", "application/json"}, {"Content-Length", std::to_string(body.size())}, {"Connection", "close"}};
  const std::string message = format_response_head(error.status(), headers) + body;
  send(client, message.data(), message.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
}

// Closing with unread input resets the connection, and the client could lose the answer that says why.
void linger_for_client(int client) {
  shutdown(client, SHUT_WR);
  const Deadline deadline = Clock::now() + std::chrono::seconds(5);
  std::array<char, 16384> block{};
  while (Clock::now() < deadline && wait_for(client, POLLIN, deadline) &&
         recv(client, block.data(), block.size(), MSG_DONTWAIT) > 0) {
  }
}

// The E2B SDKs take only a reset as a sign that the sandbox may be gone, and an answer that runs to the end of its
// connection has no other way to show that it is incomplete. A reset drops what is unsent, so that gets a moment.
void reset_on_close(int client) {
  const Deadline deadline = Clock::now() + std::chrono::seconds(1);
  for (int unsent = 0; ioctl(client, TIOCOUTQ, &unsent) == 0 && unsent > 0 && Clock::now() < deadline;)
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  const linger at_once{.l_onoff = 1, .l_linger = 0};
  setsockopt(client, SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
}

}  // namespace

Listener listen_on(const std::string& address) {
  const std::size_t colon = address.rfind(':');
  if (colon == std::string::npos || colon == 0 || !parse_integer<std::uint16_t>(address.substr(colon + 1)))
    throw Error(Fault::invalid, "cannot listen on \"" + address + "\": give HOST:PORT, such as 127.0.0.1:3000");
  const std::string host = address.substr(0, colon);
  const std::string name = host.starts_with('[') && host.ends_with(']') ? host.substr(1, host.size() - 2) : host;
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int code = getaddrinfo(name.c_str(), address.c_str() + colon + 1, &hints, &found); code != 0)
    throw Error(Fault::invalid, "cannot listen on " + address + ": " + gai_strerror(code));
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);

  Fd listener(checked(socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0), "make a socket"));
  set_socket_option(listener.get(), SOL_SOCKET, SO_REUSEADDR, 1);
  if (bind(listener.get(), found->ai_addr, found->ai_addrlen) < 0 || listen(listener.get(), SOMAXCONN) < 0)
    throw_errno("listen on " + address);
  sockaddr_in6 bound{};  // both families keep the port in the same place
  socklen_t size = sizeof bound;
  checked(getsockname(listener.get(), reinterpret_cast<sockaddr*>(&bound), &size), "read a socket's address");
  return {std::move(listener), host, ntohs(bound.sin6_port)};
}

HttpServer::HttpServer(Fd listener, Handler handler, HttpLimits limits, Encryption encryption)
    : listener_(std::move(listener)),
      handler_(std::move(handler)),
      limits_(limits),
      encryption_(std::move(encryption)),
      acceptor_([this] { accept_clients(); }) {}

void HttpServer::stop_accepting() {
  if (stopping_.exchange(true)) return;
  shutdown(listener_.get(), SHUT_RDWR);
  acceptor_.join();
}

HttpServer::~HttpServer() {
  stop_accepting();
  std::unique_lock lock(mutex_);
  // Answers that are nearly ready still get out.
  for (const int client : clients_) shutdown(client, SHUT_RD);
  client_left_.wait_for(lock, std::chrono::seconds(2), [this] { return clients_.empty(); });
  for (const int client : clients_) shutdown(client, SHUT_RDWR);
  client_left_.wait(lock, [this] { return clients_.empty(); });
}

void HttpServer::accept_clients() {
  while (!stopping_) {
    Fd client(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (client)
      admit(std::move(client));
    else if (errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == ENOBUFS)
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
}

void HttpServer::admit(Fd client) {
  const int socket = client.get();
  set_socket_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  // A client whose machine has vanished would otherwise keep its sandbox from being idle.
  set_socket_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_socket_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, 60);

  const std::scoped_lock lock(mutex_);
  if (clients_.size() >= limits_.connections) {
    turn_away(socket, {503, "the server has reached its " + std::to_string(limits_.connections) + " connections"});
    return;
  }
  try {
    std::thread([this, socket] {
      serve(socket);
      const std::scoped_lock leaving(mutex_);
      const Fd owner(socket);
      clients_.erase(socket);
      client_left_.notify_all();
    }).detach();
    clients_.insert(client.release());
  } catch (const std::system_error&) {
    turn_away(socket, {503, "the server cannot start another thread"});
  }
}

void HttpServer::serve(int client) const {
  Ending ending = Ending::linger;
  try {
    ending =
        encryption_ ? encryption_(client, limits_, [this](int clear) { return converse(clear); }) : converse(client);
  } catch (const HttpError& error) {
    turn_away(client, error);
  } catch (const std::exception&) {
    return;  // the handshake failed
  }
  if (ending == Ending::reset) reset_on_close(client);
  if (ending == Ending::linger) linger_for_client(client);
}

HttpServer::Ending HttpServer::converse(int socket) const {
  HttpConnection connection(socket, limits_);
  try {
    while (!stopping_) {
      std::optional<HttpRequest> request = connection.next_request();
      if (!request) return Ending::close;
      request->encrypted = encryption_ != nullptr;
      HttpExchange exchange(connection, std::move(*request));
      handle(exchange);
      if (exchange.broken_off()) return Ending::reset;
      if (!exchange.finish()) break;
    }
  } catch (const HttpError& error) {
    turn_away(socket, error);
  } catch (const std::exception&) {
    return Ending::close;  // the connection is broken, so there is nobody to tell
  }
  return Ending::linger;
}

void HttpServer::handle(HttpExchange& exchange) const {
  try {
    handler_(exchange);
  } catch (const std::exception& failure) {
    const HttpError error = as_http_error(failure);
    HttpHeaders headers;
    if (error.status() == 429) headers.add("Retry-After", "2");
    if (exchange.status() == 0) exchange.respond_json(error.status(), error_json(error), std::move(headers));
  }
}

}  // namespace tercet
