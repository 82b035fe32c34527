#pragma once

#include <string>
#include <utility>

#include "common/http_server.h"

namespace tercet::agent {

// A real HTTP server on a free loopback port.
struct MockServer {
  explicit MockServer(HttpServer::Handler handler, Listener listener = listen_on("127.0.0.1:0"))
      : url("http://127.0.0.1:" + std::to_string(listener.port)),
        server(std::move(listener.socket), std::move(handler)) {}

  std::string url;
  HttpServer server;
};

}  // namespace tercet::agent
