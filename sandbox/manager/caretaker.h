#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

#include "manager/sandbox.h"

namespace tercet::sandbox {

// Does what no request asks for: looks over the sandboxes up to ten times a second, and collects unreferenced layers.
class Caretaker {
 public:
  using Roll = std::function<std::vector<std::shared_ptr<Sandbox>>()>;
  Caretaker(Services& services, Roll roll);

 private:
  void watch(const std::stop_token& stop);
  void work(const std::stop_token& stop);
  void collect(const std::stop_token& stop);

  Services& services_;
  Roll roll_;
  std::mutex mutex_;
  std::condition_variable_any queued_;
  std::deque<std::shared_ptr<Sandbox>> queue_;
  std::set<const Sandbox*> in_hand_;
  std::vector<std::jthread> threads_;
};

}  // namespace tercet::sandbox
