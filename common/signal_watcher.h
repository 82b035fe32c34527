#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <thread>

#include "common/fd.h"
#include "common/tool.h"

namespace tercet {

// Takes SIGINT, SIGTERM, SIGHUP and SIGWINCH on a thread. Make it before any other thread.
// With no handler, the first of the three that end a program asks it to stop, and the next one ends it at once.
class SignalWatcher {
 public:
  SignalWatcher();
  ~SignalWatcher();

  int stop_signal() const { return stop_signal_; }  // 0 until a stop was asked for
  void await_stop() const { stop_signal_.wait(0); }
  void set_handler(std::function<void(int signal)> handler);  // returns once the old one is no longer running

  // Shows a build's progress on standard error, and ends the build by throwing once a stop was asked for.
  Progress interruptible_progress() const;

 private:
  void watch();

  Fd signals_;
  Fd closing_;
  std::mutex mutex_;
  std::function<void(int)> handler_;
  std::atomic<int> stop_signal_ = 0;
  std::thread thread_;
};

}  // namespace tercet
