#include "snapshot/warm_drafts.h"

#include "common/error.h"
#include "vm/shape.h"

namespace tercet::sandbox {
namespace {

constexpr std::uint64_t kWarmBytes = 16 * kMiB;
constexpr std::chrono::milliseconds kPauseAfterTake{50};  // the snapshot that took the last one needs the processor

}  // namespace

WarmDrafts::WarmDrafts(const LayerStore& store)
    : store_(store), thread_([this](const std::stop_token& stop) { refill(stop); }) {}

std::shared_ptr<Layer> WarmDrafts::take() {
  std::unique_lock lock(mutex_);
  std::shared_ptr<Layer> draft = std::move(ready_);
  wanted_ = true;
  changed_.notify_one();
  lock.unlock();
  return draft ? draft : store_.draft();
}

void WarmDrafts::refill(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (changed_.wait(lock, stop, [&] { return wanted_; })) {
    changed_.wait_for(lock, stop, kPauseAfterTake, [] { return false; });
    if (stop.stop_requested()) return;
    wanted_ = false;
    if (ready_) continue;
    lock.unlock();
    std::shared_ptr<Layer> draft;
    try {
      draft = store_.draft();
      draft->reserve(kWarmBytes);
    } catch (const Error&) {
      draft.reset();  // whoever takes a cold one meets the same error, and reports it
    }
    lock.lock();
    ready_ = std::move(draft);
  }
}

}  // namespace tercet::sandbox
