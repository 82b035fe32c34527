#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <set>
#include <thread>

#include "common/http_connection.h"

namespace tercet {

struct Listener {
  Fd socket;
  std::string host;  // as given; an IPv6 address is in brackets
  std::uint16_t port = 0;
};

// Takes HOST:PORT. Port 0 picks a free one. Clients queue until a server takes the listener.
Listener listen_on(const std::string& address);

// Serves each connection on a thread of its own.
class HttpServer {
 public:
  using Handler = std::function<void(HttpExchange&)>;

  enum class Ending : std::uint8_t { close, linger, reset };
  using Conversation = std::function<Ending(int socket)>;
  // Holds the conversation on a socket that carries the client's clear text. An HttpError is answered in the clear.
  using Encryption = std::function<Ending(int client, const HttpLimits&, const Conversation&)>;

  HttpServer(Fd listener, Handler handler, HttpLimits limits = {}, Encryption encryption = {});
  // Takes no more requests, tells the handlers that their clients have gone, and waits for them.
  ~HttpServer();
  void stop_accepting();  // new connections are refused, and each open one ends after its next answer

 private:
  void accept_clients();
  void admit(Fd client);
  void serve(int client) const;
  Ending converse(int socket) const;
  void handle(HttpExchange& exchange) const;

  Fd listener_;
  Handler handler_;
  HttpLimits limits_;
  Encryption encryption_;
  std::atomic<bool> stopping_ = false;
  std::mutex mutex_;
  std::condition_variable client_left_;
  std::set<int> clients_;
  std::thread acceptor_;
};

}  // namespace tercet
