#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>

#include "tools/mcp_transport.h"

namespace tercet::agent {

// One MCP server, in whichever revision of the protocol both sides know. Threads may share it.
class McpSession {
 public:
  using Opener = std::function<std::unique_ptr<McpTransport>()>;

  // `local` says that the transport starts a program. One that ends before it has agreed is Fault::invalid.
  McpSession(const Opener& open, bool local, std::string role, Deadline deadline, const std::stop_token& stop);

  bool alive() const { return transport_->alive(); }
  bool stateless() const;
  McpAnswer request(const std::string& method, Json parameters, HttpHeaders headers, Deadline deadline,
                    const std::stop_token& stop);

 private:
  bool discover(Deadline deadline, const std::stop_token& stop);
  void shake_hands(Deadline deadline, const std::stop_token& stop);
  void notify(const std::string& method, Json parameters, Deadline deadline, const std::stop_token& stop);

  std::string role_;
  std::unique_ptr<McpTransport> transport_;
  std::string version_;  // empty during the handshake
  std::atomic<std::int64_t> requests_ = 0;
};

}  // namespace tercet::agent
