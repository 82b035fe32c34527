#include "common/tool.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <sstream>

#include "common/error.h"
#include "common/spawn.h"

namespace tercet {
namespace {

constexpr std::size_t kKeptErrorBytes = 8192;

std::vector<std::string> merged_environment(std::vector<std::string> entries) {
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view inherited = *entry;
    const std::string_view name = inherited.substr(0, inherited.find('=') + 1);
    if (std::ranges::none_of(entries, [&](const std::string& set) { return set.starts_with(name); }))
      entries.emplace_back(inherited);
  }
  return entries;
}

// Appends what is ready, and closes the pipe at its end.
void drain(Fd& pipe, std::string& into) {
  std::array<char, 16384> block{};
  const ssize_t count = read(pipe.get(), block.data(), block.size());
  if (count > 0)
    into.append(block.data(), count);
  else if (count == 0 || errno != EINTR)
    pipe.reset();
}

}  // namespace

std::optional<std::filesystem::path> find_program(const std::string& name) {
  if (name.find('/') != std::string::npos) return name;
  const char* path = secure_getenv("PATH");
  std::istringstream folders(std::string(path != nullptr ? path : "/usr/bin:/bin") + ":/usr/sbin:/sbin");
  for (std::string folder; std::getline(folders, folder, ':');) {
    const auto candidate = std::filesystem::path(folder) / name;
    if (!folder.empty() && access(candidate.c_str(), X_OK) == 0) return std::filesystem::absolute(candidate);
  }
  return std::nullopt;
}

std::filesystem::path require_program(const std::string& name, const std::string& package) {
  if (auto path = find_program(name)) return *path;
  throw Error(Fault::unavailable, name + " is not installed. On Debian or Ubuntu: sudo apt-get install " + package);
}

ToolResult try_tool(const Tool& tool) {
  const std::string& name = tool.arguments.at(0);
  const auto program = find_program(name);
  if (!program) throw Error(Fault::unavailable, name + " is not installed");
  const Fd input = memory_file("input", tool.input);
  auto [output, output_end] = make_pipe();
  auto [errors, errors_end] = make_pipe();
  Process child = spawn({.program = *program,
                         .arguments = tool.arguments,
                         .environment = merged_environment(tool.environment),
                         .descriptors = {input.get(), output_end.get(), errors_end.get()},
                         .folder = tool.folder,
                         .network_namespace = tool.network_namespace});
  output_end.reset();
  errors_end.reset();

  ToolResult result;
  std::string unreported;
  const Deadline deadline = Clock::now() + tool.limit;
  while (output || errors) {
    std::array<pollfd, 2> pipes{{{output.get(), POLLIN, 0}, {errors.get(), POLLIN, 0}}};
    const int ready = poll(pipes.data(), pipes.size(), 200);
    if (Clock::now() > deadline)
      throw Error(Fault::unavailable, name + " did not finish in " + std::to_string(tool.limit.count()) + " s");
    if (ready == 0 && child.wait(Clock::now())) break;  // something that it left behind holds the pipes
    if (pipes[0].revents != 0) drain(output, result.output);
    if (pipes[1].revents == 0) continue;
    const std::size_t before = result.errors.size();
    drain(errors, result.errors);
    if (tool.on_error_line) {
      unreported += result.errors.substr(before);
      for (std::size_t end = 0; (end = unreported.find('\n')) != std::string::npos; unreported.erase(0, end + 1))
        tool.on_error_line(std::string_view(unreported).substr(0, end));
    }
    if (result.errors.size() > kKeptErrorBytes) result.errors.erase(0, result.errors.size() - kKeptErrorBytes);
  }
  if (!child.wait(deadline)) throw Error(Fault::unavailable, name + " did not exit");
  result.status = child.status();
  return result;
}

std::string run_tool(const Tool& tool) {
  ToolResult result = try_tool(tool);
  if (result.status == 0) return std::move(result.output);
  std::string cause = result.errors.substr(result.errors.size() - std::min<std::size_t>(result.errors.size(), 1000));
  cause.erase(cause.find_last_not_of('\n') + 1);
  const bool full = cause.find("No space left on device") != std::string::npos;
  throw Error(full ? Fault::no_space : Fault::unavailable,
              std::filesystem::path(tool.arguments[0]).filename().string() + " failed with status " +
                  std::to_string(result.status) + ": " + cause);
}

}  // namespace tercet
