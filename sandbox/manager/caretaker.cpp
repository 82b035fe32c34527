#include "manager/caretaker.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <ctime>

#include "os/nap.h"

namespace tercet::sandbox {
namespace {

constexpr int kWorkers = 8;  // so that a few stuck guests do not delay the timeouts of all others
constexpr std::chrono::milliseconds kWatchInterval{100};
constexpr std::chrono::milliseconds kCollectInterval{500};

// A look takes longer the more sandboxes and layers there are, so beyond some number they become rarer.
class Pace {
 public:
  Pace(std::chrono::milliseconds least, int rest_for_each_unit_of_work)
      : least_(least), factor_(rest_for_each_unit_of_work) {}

  std::chrono::milliseconds next_rest() {
    timespec time{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    const auto total = std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
    const auto work = total - std::exchange(worked_, total);
    return std::clamp(std::chrono::ceil<std::chrono::milliseconds>(work * factor_), least_, 20 * least_);
  }

 private:
  std::chrono::milliseconds least_;
  int factor_;
  std::chrono::nanoseconds worked_{};
};

}  // namespace

Caretaker::Caretaker(Services& services, Roll roll) : services_(services), roll_(std::move(roll)) {
  for (int i = 0; i < kWorkers; ++i) threads_.emplace_back([this](const std::stop_token& stop) { work(stop); });
  threads_.emplace_back([this](const std::stop_token& stop) { watch(stop); });
  threads_.emplace_back([this](const std::stop_token& stop) { collect(stop); });
}

void Caretaker::watch(const std::stop_token& stop) {
  Pace pace(kWatchInterval, 10);
  do {
    for (const std::shared_ptr<Sandbox>& sandbox : roll_()) {
      if (!sandbox->needs_care()) continue;
      const std::scoped_lock lock(mutex_);
      if (!in_hand_.insert(sandbox.get()).second) continue;
      queue_.push_back(sandbox);
      queued_.notify_one();
    }
  } while (nap(stop, pace.next_rest()));
}

void Caretaker::work(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (queued_.wait(lock, stop, [&] { return !queue_.empty(); }) && !stop.stop_requested()) {
    const std::shared_ptr<Sandbox> sandbox = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    sandbox->care();
    lock.lock();
    in_hand_.erase(sandbox.get());
  }
}

void Caretaker::collect(const std::stop_token& stop) {
  Pace pace(kCollectInterval, 100);
  do {
    try {
      services_.catalog.collect_layers(services_.store);
    } catch (const std::exception& error) {
      spdlog::error("cannot collect unreferenced layers: {}", error.what());
    }
  } while (nap(stop, pace.next_rest()));
}

}  // namespace tercet::sandbox
