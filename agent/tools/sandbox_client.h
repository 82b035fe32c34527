#pragma once

#include <stop_token>
#include <string>

#include "common/fd.h"
#include "common/json.h"
#include "link/http_client.h"
#include "loop/config.h"
#include "loop/types.h"

namespace tercet::agent {

struct Machine {
  std::string id;
  std::string access_token;
};

// The sandbox server's public API. A NetworkError says that a retry may work.
class SandboxClient {
 public:
  SandboxClient(SandboxConfig config, const NetworkPolicy& network);

  Machine create(const std::string& source, const std::string& owner, const std::stop_token& stop);
  // False unless it was found paused, and so is as it was left.
  bool resume(const Machine& machine, const std::stop_token& stop);
  // NetworkError if the guest has ever crashed: the server then puts it back to an earlier save by itself.
  std::string snapshot(const Machine& machine);
  void pause(const Machine& machine);
  bool survives(const Machine& machine);
  void kill_all(const std::string& owner, Deadline deadline);

  ToolResult run(const Machine& machine, const std::string& command, const std::stop_token& stop);
  ToolResult read_file(const Machine& machine, const std::string& path, const std::stop_token& stop);
  ToolResult write_file(const Machine& machine, const std::string& path, std::string content,
                        const std::stop_token& stop);

 private:
  HttpCall control_call(const std::string& path, const Json& body, Deadline deadline,
                        const std::stop_token& stop = {}) const;
  HttpCall guest_call(const Machine& machine, const std::string& path, const std::stop_token& stop) const;
  Json require_success(const HttpReply& reply, const std::string& step) const;
  ToolResult refusal_of(const HttpReply& reply) const;
  std::int64_t lifetime_seconds() const;

  SandboxConfig config_;
  HttpClient http_;
  HttpHeaders key_;
};

}  // namespace tercet::agent
