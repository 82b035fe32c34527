#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <future>
#include <mutex>
#include <thread>

#include "common/spawn.h"
#include "common/tool.h"
#include "link/links.h"
#include "tools/mcp_transport.h"
#include "tools/mcp_wire.h"

namespace tercet::agent {
namespace {

constexpr std::chrono::milliseconds kStopCheck{100};
constexpr std::chrono::seconds kGraceToExit{2};

// A server gets none of the agent's secrets unless the configuration hands them over.
std::vector<std::string> server_environment(const McpConfig& config, const std::string& role) {
  std::map<std::string, std::string> variables = config.environment;
  for (const char* name : {"HOME", "LANG", "LC_ALL", "LOGNAME", "PATH", "SHELL", "TERM", "TMPDIR", "TZ", "USER"})
    if (const char* value = std::getenv(name)) variables.emplace(name, value);  // NOLINT(concurrency-mt-unsafe)
  if (!config.api_key_env.empty()) variables.emplace(config.api_key_env, secret_from(config.api_key_env, role));
  for (char* const* entry = environ; config.inherit_environment && *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (const std::size_t equals = text.find('='); equals != std::string_view::npos)
      variables.emplace(text.substr(0, equals), text.substr(equals + 1));
  }
  std::vector<std::string> environment;
  environment.reserve(variables.size());
  for (const auto& [name, value] : variables) environment.push_back((name + '=') += value);
  return environment;
}

std::filesystem::path server_program(const McpConfig& config, const std::string& role) {
  const std::string& name = config.command.at(0);
  if (name.find('/') != std::string::npos) return std::filesystem::absolute(config.folder / name);
  if (const auto found = find_program(name)) return std::filesystem::absolute(*found);
  throw Error(Fault::invalid, "cannot start " + role + ": there is no program \"" + name + "\" in PATH");
}

// Unlike a pipe, a socket can be written without SIGPIPE.
std::pair<Fd, Fd> make_socket_pair() {
  std::array<int, 2> ends{};
  checked(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()), "create a socket pair");
  return {Fd(ends[0]), Fd(ends[1])};
}

// Has the kernel kill a process group when this object goes, or this process, however it ends. A server is often the
// child of a shell or a launcher, and one that outlived the agent could act after its call had been settled.
// Closing one end of a pipe signals the owner of the other, so both are armed: either may be closed first.
class GroupLifeline {
 public:
  void tie(pid_t group) const {
    for (const int end : {ends_.first.get(), ends_.second.get()}) {
      checked(fcntl(end, F_SETOWN, -group), "watch a process group");
      checked(fcntl(end, F_SETSIG, SIGKILL), "watch a process group");
      checked(fcntl(end, F_SETFL, O_ASYNC), "watch a process group");
    }
  }

  void untie() const {
    for (const int end : {ends_.first.get(), ends_.second.get()}) fcntl(end, F_SETFL, 0);
  }

 private:
  std::pair<Fd, Fd> ends_ = make_pipe();
};

// One call at a time, as a line of JSON each way.
class StdioTransport final : public McpTransport {
 public:
  StdioTransport(const McpConfig& config, std::string role) : role_(std::move(role)) {
    auto [input, its_input] = make_socket_pair();
    auto [output, its_output] = make_pipe();
    input_ = std::move(input);
    output_ = std::move(output);
    // Ctrl-C is for the agent, which lets a call finish.
    const Launch launch{.program = server_program(config, role_),
                        .arguments = config.command,
                        .environment = server_environment(config, role_),
                        .descriptors = {its_input.get(), its_output.get(), STDERR_FILENO},
                        .folder = config.folder,
                        .own_session = true};
    std::packaged_task<Process()> start([&] { return spawn(launch); });
    std::future<Process> started = start.get_future();
    // A child dies with the thread that started it, and the caller's may end first.
    parent_ = std::jthread([start = std::move(start)](const std::stop_token& stop) mutable {
      start();
      sleep_until(kNoDeadline, stop);
    });
    try {
      process_ = started.get();
      lifeline_.tie(process_.pid());
    } catch (const Error& error) {
      throw Error(Fault::invalid, "cannot start " + role_ + ": " + error.what());
    }
  }

  ~StdioTransport() override {
    try {
      const bool was_alive = StdioTransport::alive();
      input_.reset();
      if (process_.wait(Clock::now() + kGraceToExit)) {
        if (was_alive) lifeline_.untie();  // it ended in good order, and meant to leave what it left
        return;
      }
      ::kill(-process_.pid(), SIGTERM);  // not yet reaped, so the id is still its own
      process_.wait(Clock::now() + kGraceToExit);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): Process kills it
    }
  }

  bool alive() override { return !broken_ && !wait_for(process_.handle(), POLLIN, Clock::now()); }

  McpAnswer exchange(const McpRequest& request) override {
    const std::unique_lock turn = take_turn(request);
    if (!alive()) throw NetworkError(role_ + ' ' + how_it_ended(), false);
    unsent_ += dump_json(request.message) + '\n';
    const std::uint64_t whole_at = sent_ + unsent_.size();
    const auto give_up = [&](const std::string& why) {
      // A server would take the part of a line for a malformed request, at worst; all but the newline is a request.
      const bool delivered = sent_ + 1 >= whole_at;
      if (sent_ < whole_at) broken_ = true;
      return NetworkError(role_ + ' ' + why, delivered);
    };
    for (;;) {
      while (const auto line = next_line()) {
        Json message = read_mcp_message(*line);  // servers do print other things here
        if (is_response_to(message, request.message)) return {std::move(message)};
        if (is_server_request(message)) unsent_ += dump_json(answer_server_request(message)) + '\n';
      }
      if (!request.message.contains("id") && sent_ >= whole_at) return {};
      if (request.stop.stop_requested()) throw give_up("had not answered when the call was stopped");
      if (Clock::now() >= request.deadline) throw give_up("did not answer in time");
      if (!move_bytes(std::min(request.deadline, Clock::now() + kStopCheck))) {
        broken_ = true;
        throw give_up(how_it_ended() + " before it answered");
      }
    }
  }

 private:
  std::string how_it_ended() {
    const bool ended = process_.wait(Clock::now() + std::chrono::seconds(1));
    return ended ? "ended with status " + std::to_string(process_.status()) : "broke off its connection";
  }

  std::unique_lock<std::timed_mutex> take_turn(const McpRequest& request) {
    std::unique_lock turn(mutex_, std::defer_lock);
    while (!turn.try_lock_for(kStopCheck))
      if (request.stop.stop_requested() || Clock::now() >= request.deadline)
        throw NetworkError(role_ + " is busy with another call", false);
    return turn;
  }

  std::optional<std::string> next_line() {
    const std::size_t end = unread_.find('\n', searched_);
    searched_ = end == std::string::npos ? unread_.size() : 0;
    if (searched_ > kMaxMcpMessageBytes) {
      broken_ = true;
      throw ReplyTooLarge(role_ + " answered with more than " + std::to_string(kMaxMcpMessageBytes) + " bytes");
    }
    if (end == std::string::npos) return std::nullopt;
    std::string line = unread_.substr(0, end);
    unread_.erase(0, end + 1);
    return line;
  }

  // Both ways at once, since a server that cannot write may not read. False once nothing more can come.
  bool move_bytes(Deadline deadline) {
    // The process is watched too, because a child of its own may keep the pipe open.
    std::array<pollfd, 3> events{{{output_.get(), POLLIN, 0},
                                  {unsent_.empty() ? -1 : input_.get(), POLLOUT, 0},
                                  {process_.handle(), POLLIN, 0}}};
    const auto wait = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
    if (poll(events.data(), events.size(), std::max(static_cast<int>(wait), 0)) <= 0) return true;
    if (events[0].revents != 0) {
      std::array<char, 16384> block{};
      // NOLINTNEXTLINE(clang-analyzer-unix.BlockInCriticalSection): poll has found it readable
      const ssize_t count = read(output_.get(), block.data(), block.size());
      if (count > 0) unread_.append(block.data(), count);
      return count > 0 || (count < 0 && errno == EINTR);
    }
    if (events[2].revents != 0) return false;
    const ssize_t count = send(input_.get(), unsent_.data(), unsent_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (count < 0) return errno == EAGAIN || errno == EINTR;
    unsent_.erase(0, count);
    sent_ += count;
    return true;
  }

  std::string role_;
  std::jthread parent_;
  GroupLifeline lifeline_;
  Process process_;
  Fd input_;
  Fd output_;
  std::timed_mutex mutex_;
  std::atomic<bool> broken_ = false;
  std::string unsent_;
  std::uint64_t sent_ = 0;
  std::string unread_;
  std::size_t searched_ = 0;  // how much of `unread_` is known to hold no newline
};

}  // namespace

std::unique_ptr<McpTransport> open_stdio_transport(const McpConfig& config, const std::string& role) {
  return std::make_unique<StdioTransport>(config, role);
}

}  // namespace tercet::agent
