#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <functional>
#include <future>
#include <vector>

#include "os/cores.h"

namespace tercet::sandbox {

// Calls task(0) to task(count - 1), and throws what one of them threw. Tasks often wait, so a core gets two threads.
inline void for_each_in_parallel(std::size_t count, const std::function<void(std::size_t)>& task,
                                 std::size_t most_at_once = std::size_t{2} * usable_cores()) {
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    for (std::size_t index = next++; index < count; index = next++) task(index);
  };
  const std::size_t threads = std::min(count, most_at_once);
  std::vector<std::future<void>> others;
  for (std::size_t i = 1; i < threads; ++i) others.push_back(std::async(std::launch::async, work));
  work();
  for (std::future<void>& other : others) other.get();
}

}  // namespace tercet::sandbox
