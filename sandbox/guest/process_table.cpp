#include "guest/process_table.h"

#include <sys/signalfd.h>
#include <sys/wait.h>

#include <csignal>

namespace tercet::sandbox::agent {
namespace {

constexpr std::size_t kMaxEnded = 256;
constexpr std::size_t kMaxEndedOutput = std::size_t{8} << 20;

class Listening : public Task {
 public:
  Listening(Channel& channel, std::shared_ptr<Process> process) : channel_(channel), process_(std::move(process)) {
    process_->add_listener(channel_);
  }
  ~Listening() override { process_->remove_listener(channel_); }
  void advance() override {}

 private:
  Channel& channel_;
  std::shared_ptr<Process> process_;
};

class Feeding : public Task {
 public:
  Feeding(Channel& channel, std::shared_ptr<Process> process, bool terminal)
      : channel_(channel), process_(std::move(process)), terminal_(terminal) {}
  ~Feeding() override { process_->stop_feeding(*this); }

  void advance() override {
    // A process may exit on its last byte, before the stream's end has come.
    if (!started_ || !channel_.input().empty()) channel_.consume(process_->feed(*this, terminal_, channel_.input()));
    started_ = true;
    if (channel_.input_ended()) channel_.finish(wire::Done{});
  }

 private:
  Channel& channel_;
  std::shared_ptr<Process> process_;
  bool terminal_;
  bool started_ = false;
};

Fd take_child_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGCHLD);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return Fd(checked(signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK), "watch for ended processes"));
}

bool selects(const wire::Selector& selector, const Process& process) {
  return selector.tag ? process.description().tag == selector.tag : process.description().pid == selector.pid;
}

[[noreturn]] void refuse_selector(const wire::Selector& selector) {
  const std::string which = selector.tag ? "tag " + *selector.tag : "pid " + std::to_string(selector.pid);
  throw wire::Refusal(wire::Problem::not_found, "process with " + which + " not found");
}

}  // namespace

ProcessTable::ProcessTable(Loop& loop) : loop_(loop), child_signals_(loop, take_child_signals()) {}

std::unique_ptr<Task> ProcessTable::start(Channel& channel, wire::StartProcess request) {
  active_.push_front(std::make_shared<Process>(loop_, std::move(request)));
  return std::make_unique<Listening>(channel, active_.front());
}

std::unique_ptr<Task> ProcessTable::connect(Channel& channel, const wire::Selector& selector) {
  for (const Processes* processes : {&active_, &ended_})
    for (const auto& process : *processes)
      if (selects(selector, *process)) return std::make_unique<Listening>(channel, process);
  refuse_selector(selector);
}

// NOLINTNEXTLINE(readability-make-member-function-const): the task changes the process
std::unique_ptr<Task> ProcessTable::feed(Channel& channel, const wire::FeedProcess& request) {
  return std::make_unique<Feeding>(channel, running(request.process), request.terminal);
}

void ProcessTable::list(Channel& channel) const {
  for (auto process = active_.end(); process != active_.begin();)
    if ((*--process)->running()) channel.reply((*process)->description());
}

const std::shared_ptr<Process>& ProcessTable::running(const wire::Selector& selector) const {
  for (const auto& process : active_)
    if (process->running() && selects(selector, *process)) return process;
  refuse_selector(selector);
}

void ProcessTable::advance() {
  if (child_signals_.read()) reap();
  active_.remove_if([this](const auto& process) {
    process->advance();
    if (process->ended()) remember(process);
    return process->ended();
  });
  draining_.remove_if([](const auto& process) {
    process->advance();
    return !process->has_open_output();
  });
}

void ProcessTable::reap() {
  int status = 0;
  for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG)) > 0;)
    for (const auto& process : active_)
      if (process->running() && process->pid() == pid) process->on_exit(status);
}

void ProcessTable::remember(const std::shared_ptr<Process>& process) {
  if (process->has_open_output()) draining_.push_front(process);
  ended_.push_front(process);
  std::size_t output = 0;
  if (process->unread_size() > 0)
    for (const auto& each : ended_) output += each->unread_size();
  while (ended_.size() > kMaxEnded || output > kMaxEndedOutput) {
    output -= std::min(output, ended_.back()->unread_size());
    ended_.pop_back();
  }
}

}  // namespace tercet::sandbox::agent
