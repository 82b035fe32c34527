#include "model/model_process.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <array>

#include "common/encoding.h"
#include "common/error.h"
#include "common/spawn.h"
#include "common/tool.h"

namespace tercet::agent {
namespace {

constexpr std::size_t kKeptOutputBytes = 1200;

// A child dies with the thread that spawned it, so one thread does that and stays, keeping the output's end.
std::string keep_running(Launch launch, const Fd& stop) {
  auto [output, output_end] = make_pipe();
  const Fd input = open_file("/dev/null", O_RDONLY);
  launch.descriptors = {input.get(), output_end.get(), output_end.get()};
  Process server = spawn(launch);
  output_end.reset();

  std::string last;
  while (true) {
    std::array<pollfd, 3> watched{{{stop.get(), POLLIN, 0}, {output.get(), POLLIN, 0}, {server.handle(), POLLIN, 0}}};
    if (poll(watched.data(), watched.size(), -1) < 0) continue;
    if (watched[0].revents != 0) return "was stopped";
    if (watched[1].revents == 0) break;
    std::array<char, 16384> block{};
    const ssize_t count = read(output.get(), block.data(), block.size());
    if (count <= 0) output.reset();
    last.append(block.data(), std::max<ssize_t>(count, 0));
    if (last.size() > kKeptOutputBytes) last.erase(0, last.size() - kKeptOutputBytes);
  }
  server.wait(kNoDeadline);
  if (last.size() == kKeptOutputBytes) last.erase(0, last.find('\n') + 1);
  return "ended with status " + std::to_string(server.status()) +
         (last.empty() ? "" : ":\n" + std::string(trim_space(last)));
}

}  // namespace

ModelProcess::ModelProcess(const std::vector<std::string>& command, const std::filesystem::path& folder) {
  const auto program = find_program(command.at(0));
  if (!program || access((folder / *program).c_str(), X_OK) != 0)
    throw Error(Fault::invalid, "cannot start the model's server: " + command[0] + " is not installed");
  Launch launch{.program = std::filesystem::absolute(folder / *program), .arguments = command, .folder = folder};
  for (char** entry = environ; *entry != nullptr; ++entry) launch.environment.emplace_back(*entry);
  auto [stop_signal, stop_end] = make_pipe();
  stop_ = std::move(stop_end);
  ending_ = std::async(std::launch::async, [launch = std::move(launch), stop = std::move(stop_signal)] {
    return keep_running(launch, stop);
  });
}

ModelProcess::~ModelProcess() {
  stop_.reset();
  ending_.wait();
}

std::optional<std::string> ModelProcess::ending(Deadline deadline) const {
  if (ending_.wait_until(deadline) != std::future_status::ready) return std::nullopt;
  return ending_.get();
}

}  // namespace tercet::agent
