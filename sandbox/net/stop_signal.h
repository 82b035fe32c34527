#pragma once

#include <sys/eventfd.h>

#include <stop_token>

#include "common/error.h"
#include "common/fd.h"

namespace tercet::sandbox {

// Lets a thread that waits in poll(2) see a request to stop.
class StopSignal {
 public:
  int fd() const { return event_.get(); }

  // fd() becomes readable at a request, as long as the result lives.
  auto follow(const std::stop_token& stop) const {
    return std::stop_callback(stop, [this] { eventfd_write(fd(), 1); });
  }

 private:
  Fd event_{checked(eventfd(0, EFD_CLOEXEC), "create an event")};
};

}  // namespace tercet::sandbox
