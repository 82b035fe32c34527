#include "manager/caretaker.h"

#include <spdlog/spdlog.h>

#include "os/nap.h"

namespace tercet::sandbox {
namespace {

constexpr int kWorkers = 8;  // so that a few stuck guests do not delay the timeouts of all others
constexpr std::chrono::milliseconds kWatchInterval{100};
constexpr std::chrono::milliseconds kCollectInterval{500};

}  // namespace

Caretaker::Caretaker(Services& services, Roll roll) : services_(services), roll_(std::move(roll)) {
  for (int i = 0; i < kWorkers; ++i) threads_.emplace_back([this](const std::stop_token& stop) { work(stop); });
  threads_.emplace_back([this](const std::stop_token& stop) { watch(stop); });
  threads_.emplace_back([this](const std::stop_token& stop) { collect(stop); });
}

void Caretaker::watch(const std::stop_token& stop) {
  do {
    for (const std::shared_ptr<Sandbox>& sandbox : roll_()) {
      if (!sandbox->needs_care()) continue;
      const std::scoped_lock lock(mutex_);
      if (!in_hand_.insert(sandbox.get()).second) continue;
      queue_.push_back(sandbox);
      queued_.notify_one();
    }
  } while (nap(stop, kWatchInterval));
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
  do {
    try {
      services_.catalog.collect_layers(services_.store);
    } catch (const std::exception& error) {
      spdlog::error("cannot collect unreferenced layers: {}", error.what());
    }
  } while (nap(stop, kCollectInterval));
}

}  // namespace tercet::sandbox
