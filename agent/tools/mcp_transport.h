#pragma once

#include <memory>
#include <stop_token>
#include <string>

#include "common/fd.h"
#include "link/http_client.h"
#include "loop/config.h"
#include "tools/json_fields.h"

namespace tercet::agent {

inline constexpr std::size_t kMaxMcpMessageBytes = std::size_t{64} << 20;

struct McpRequest {
  Json message;
  HttpHeaders headers;  // for a transport that has them
  Deadline deadline;
  std::stop_token stop;
};

struct McpAnswer {
  Json message;          // a JSON-RPC response; null after a notification
  bool refused = false;  // the server turned it away unread, as when it has forgotten the session
};

// Carries JSON-RPC to one MCP server. Threads may share it.
class McpTransport {
 public:
  virtual ~McpTransport() = default;
  // Waits for the response if the message has an id. NetworkError if there is none by the deadline.
  virtual McpAnswer exchange(const McpRequest& request) = 0;
  virtual bool alive() = 0;
};

std::unique_ptr<McpTransport> open_stdio_transport(const McpConfig& config, const std::string& role);
std::unique_ptr<McpTransport> open_http_transport(const std::string& url, HttpHeaders credentials, HttpClient& http);

}  // namespace tercet::agent
