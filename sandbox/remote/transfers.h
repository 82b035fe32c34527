#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <future>
#include <vector>

namespace tercet::sandbox {

// Like for_each_in_parallel, for tasks that wait for a server: their number at once does not depend on the cores, and
// none starts after one has failed, since each would wait as long again.
inline void transfer_in_parallel(std::size_t count, const std::function<void(std::size_t)>& task,
                                 std::size_t most_at_once = 8) {
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    try {
      for (std::size_t index = next++; index < count; index = next++) task(index);
    } catch (...) {
      next = count;
      throw;
    }
  };
  std::vector<std::future<void>> others;
  for (std::size_t i = 1; i < std::min(count, most_at_once); ++i)
    others.push_back(std::async(std::launch::async, work));
  work();
  for (std::future<void>& other : others) other.get();
}

}  // namespace tercet::sandbox
