#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "common/json.h"
#include "loop/types.h"

namespace tercet::agent {

std::string start_command_request(const std::string& command);

// Reads the events of a sandbox's command, in Connect's framing, and keeps the two ends of its output.
class CommandStream {
 public:
  void feed(std::string_view bytes);
  ToolResult result() const;  // NetworkError if the stream broke off

 private:
  void take_event(const Json& event);
  void take_error(const Json& error);
  void take_output(std::string_view bytes);

  std::string unread_;
  std::string head_;
  std::string tail_;
  std::uint64_t dropped_ = 0;
  bool started_ = false;
  std::optional<ToolResult> ending_;
};

}  // namespace tercet::agent
