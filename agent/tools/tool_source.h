#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace tercet::agent {

struct ToolSpec {
  std::string name;
  std::string description;
  std::string input_schema;  // JSON
  // Safe to repeat by construction. A server's own hints never set it: only the user can declare that.
  bool idempotent = false;
};

struct ToolRequest {
  std::string id;  // deterministic; passed on as the idempotency key
  std::string name;
  std::string arguments;   // a JSON object
  std::string run{};       // unique across state folders; labels the run's sandbox
  std::string snapshot{};  // the run's latest committed snapshot; empty before the first
};

enum class ToolOutcome : std::uint8_t {
  done,
  failed,    // the tool answered with an error, which the model should see
  not_sent,  // it had no effect, so it may be tried again: the link is down
  unknown,   // it may or may not have taken effect
};

struct ToolReply {
  ToolOutcome outcome = ToolOutcome::done;
  std::string text;        // for the model; the cause, if not_sent or unknown
  std::string snapshot{};  // if not empty, commit it with the step and pass it to later calls
};

// Somewhere that tools live. It connects at its first use, and again after a failure. One thread uses it at a time.
class ToolSource {
 public:
  virtual ~ToolSource() = default;

  // Fault::unavailable if a retry may work, and Fault::invalid if the configuration is at fault.
  virtual std::vector<ToolSpec> list() = 0;
  // Throws only if nothing was sent and a retry cannot help, as for a host outside the boundary.
  virtual ToolReply call(const ToolRequest& request) = 0;
};

}  // namespace tercet::agent
