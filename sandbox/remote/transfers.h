#pragma once

#include <atomic>
#include <cstddef>
#include <functional>

#include "os/parallel.h"

namespace tercet::sandbox {

// Like for_each_in_parallel, for tasks that wait for a server: their number at once does not depend on the cores, and
// none starts after one has failed, since each would wait as long again.
inline void transfer_in_parallel(std::size_t count, const std::function<void(std::size_t)>& task,
                                 std::size_t most_at_once = 8) {
  std::atomic<bool> failed = false;
  const auto unless_failed = [&](std::size_t index) {
    try {
      if (!failed) task(index);
    } catch (...) {
      failed = true;
      throw;
    }
  };
  for_each_in_parallel(count, unless_failed, most_at_once);
}

}  // namespace tercet::sandbox
