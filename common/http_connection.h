#pragma once

#include <atomic>
#include <chrono>

#include "common/fd.h"
#include "common/http_wire.h"

namespace tercet {

struct HttpLimits {
  std::size_t connections = 8192;
  std::chrono::milliseconds head = std::chrono::seconds(30);  // for a whole head, and for a connection's first
  // Longer than the E2B SDK's five minutes, so that the client is the one to close an idle connection.
  std::chrono::milliseconds idle = std::chrono::minutes(10);
  std::chrono::milliseconds body_stall = std::chrono::minutes(5);
  // A client may start a command in the background and read its output much later.
  std::chrono::milliseconds write_stall = std::chrono::hours(1);
};

// The server's side of one client's connection, shared by the exchanges on it.
struct HttpConnection {
  HttpConnection(int client, const HttpLimits& bounds);

  // Nothing if the client has closed the connection, or left it idle.
  std::optional<HttpRequest> next_request();

  int socket;
  HttpLimits limits;
  HttpReader reader;
  Deadline read_deadline;
  std::atomic<bool> reading_cancelled = false;
  int version = 0;  // of the latest request
  bool keep_alive = false;

 private:
  std::size_t receive(std::span<char> into) const;
};

}  // namespace tercet
