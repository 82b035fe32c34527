#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "common/fd.h"

namespace tercet::sandbox::agent {

// The agent works in turns: everything advances as far as it can without blocking, and then the loop waits.
// Readiness is edge-triggered, so a port that reports a hang-up for as long as no host is there costs nothing.
class Loop {
 public:
  Loop();

  // These hold for the next wait only. So an idle agent has no timer.
  void turn_again() { busy_ = true; }
  void wake_at(Deadline deadline);
  // Lets a process that writes many small pieces get ahead, so that they travel together.
  void let_output_gather() { gather_ = true; }

  void wait();

 private:
  friend class Watched;

  Fd epoll_;
  std::vector<std::uint32_t> ready_;  // by descriptor
  std::vector<char> block_;
  Deadline wake_ = kNoDeadline;
  bool busy_ = false;
  bool gather_ = false;
};

// A non-blocking descriptor. Reading and writing make a system call only if it may succeed.
class Watched {
 public:
  Watched() = default;
  Watched(Loop& loop, Fd fd);

  int get() const { return fd_.get(); }
  explicit operator bool() const { return static_cast<bool>(fd_); }
  void close() { fd_.reset(); }

  // Nothing if it would block. Empty at the end or on an error, with errno 0 at the end. Valid until any next read.
  std::optional<std::string_view> read();
  // How many bytes it took. Nothing on an error.
  std::optional<std::size_t> write(std::string_view bytes);
  bool may_write();

 private:
  std::uint32_t& ready() { return loop_->ready_[fd_.get()]; }

  Loop* loop_ = nullptr;
  Fd fd_;
};

}  // namespace tercet::sandbox::agent
