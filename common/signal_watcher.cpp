#include "common/signal_watcher.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <iostream>

#include "common/error.h"

namespace tercet {

SignalWatcher::SignalWatcher() : closing_(checked(eventfd(0, EFD_CLOEXEC), "make an event")) {
  sigset_t watched;
  sigemptyset(&watched);
  for (const int number : {SIGINT, SIGTERM, SIGWINCH}) sigaddset(&watched, number);
  // A blocked signal arrives even if it is ignored, which would undo nohup.
  struct sigaction hang_up{};
  sigaction(SIGHUP, nullptr, &hang_up);
  if (hang_up.sa_handler != SIG_IGN) sigaddset(&watched, SIGHUP);
  pthread_sigmask(SIG_BLOCK, &watched, nullptr);
  signals_.reset(checked(signalfd(-1, &watched, SFD_CLOEXEC), "watch for signals"));
  thread_ = std::thread([this] { watch(); });
}

SignalWatcher::~SignalWatcher() {
  eventfd_write(closing_.get(), 1);
  thread_.join();
}

void SignalWatcher::set_handler(std::function<void(int)> handler) {
  const std::scoped_lock lock(mutex_);
  handler_ = std::move(handler);
}

Progress SignalWatcher::interruptible_progress() const {
  return [this](std::string_view line) {
    if (stop_signal() != 0) throw Error(Fault::unavailable, "interrupted");
    std::cerr << std::string(line) + '\n';
  };
}

void SignalWatcher::watch() {
  std::array<pollfd, 2> events{{{signals_.get(), POLLIN, 0}, {closing_.get(), POLLIN, 0}}};
  while (poll(events.data(), events.size(), -1) < 0 || events[1].revents == 0) {
    signalfd_siginfo received{};
    if (events[0].revents == 0 || read(signals_.get(), &received, sizeof received) <= 0) continue;
    const int number = static_cast<int>(received.ssi_signo);
    const std::scoped_lock lock(mutex_);
    if (handler_) {
      handler_(number);
    } else if (number != SIGWINCH) {
      if (stop_signal_.exchange(number) != 0) _exit(128 + number);
      stop_signal_.notify_all();
    }
  }
}

}  // namespace tercet
