#pragma once

#include <chrono>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "link/http_client.h"
#include "tools/tool_source.h"

namespace tercet::agent {

// Either `command` (stdio) or `url` (streamable HTTP).
struct McpOptions {
  std::string name;
  std::vector<std::string> command{};
  std::vector<std::string> environment{};  // NAME=value, over PATH, HOME and the like; the rest is not inherited
  std::filesystem::path folder{};
  std::string url{};
  HttpHeaders headers{};
  std::chrono::milliseconds timeout = std::chrono::minutes(5);  // for one call
};

// Another agent, as one tool called `name` that takes {"task": TEXT}.
struct A2aOptions {
  std::string name;
  std::string url;            // of the agent, or of its card
  std::string description{};  // instead of the card's
  HttpHeaders headers{};
  std::chrono::milliseconds timeout = std::chrono::minutes(30);
};

// The tools shell, read_file and write_file.
struct SandboxOptions {
  std::string url = "http://127.0.0.1:3000";
  std::string api_key{};
  std::string template_name = "base";
  bool internet = false;
  std::chrono::milliseconds timeout = std::chrono::minutes(5);  // for one command
};

// These check the options and the boundary (Fault::invalid), and contact nothing.
std::unique_ptr<ToolSource> make_mcp_source(McpOptions options, const NetworkPolicy& network);
std::unique_ptr<ToolSource> make_a2a_source(A2aOptions options, const NetworkPolicy& network);
std::unique_ptr<ToolSource> make_sandbox_source(SandboxOptions options, const NetworkPolicy& network);

// Splits a command as a shell would, with quotes and backslashes, but expands nothing.
std::vector<std::string> split_command(std::string_view command);

}  // namespace tercet::agent
