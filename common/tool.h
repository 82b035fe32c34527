#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/fd.h"

namespace tercet {

// Takes one line for whoever is waiting.
using Progress = std::function<void(std::string_view line)>;

// Looks in PATH, then in the sbin folders, which an ordinary user's PATH often lacks.
std::optional<std::filesystem::path> find_program(const std::string& name);
// The error says which Debian package to install.
std::filesystem::path require_program(const std::string& name, const std::string& package);

// One run of another program, without a shell. It dies with the caller.
struct Tool {
  std::vector<std::string> arguments;
  std::vector<std::string> environment{};  // NAME=value, over the caller's own
  std::string input{};
  std::filesystem::path folder{};
  int network_namespace = -1;
  Progress on_error_line{};
  std::chrono::seconds limit{3600};
};

struct ToolResult {
  int status = 0;  // 128 + N after signal N
  std::string output;
  std::string errors;  // the last 8 KiB
};

ToolResult try_tool(const Tool& tool);
// Returns the output. A failure throws Fault::unavailable with the end of the tool's own message.
std::string run_tool(const Tool& tool);

}  // namespace tercet
