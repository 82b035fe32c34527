#pragma once

#include <sys/types.h>

#include <chrono>
#include <cstdint>
#include <ctime>

#include "common/fd.h"

namespace tercet::sandbox {

// What a VMM's process takes of the host, and its standing there. One that has ended takes nothing.
class VmmGauge {
 public:
  // Also makes it the kernel's first choice, should memory run out after all.
  explicit VmmGauge(pid_t pid);

  std::uint64_t private_bytes() const;
  std::chrono::milliseconds processor_time_since_last_asked();
  void set_yielding(bool yielding);  // only root can undo it

 private:
  pid_t pid_;
  Fd pages_;
  clockid_t clock_ = 0;
  std::chrono::milliseconds processor_time_{};
  bool yielding_ = false;
};

}  // namespace tercet::sandbox
