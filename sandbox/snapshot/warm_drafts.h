#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>

#include "snapshot/layer_store.h"

namespace tercet::sandbox {

// Keeps one draft ready whose first pages are in the page cache already. Getting fresh pages from the kernel costs
// more than copying into them, above all inside a VM, and would happen while a guest stands still. Thread-safe.
class WarmDrafts {
 public:
  explicit WarmDrafts(const LayerStore& store);

  std::shared_ptr<Layer> take();  // a cold one, if none is ready

 private:
  void refill(const std::stop_token& stop);

  const LayerStore& store_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::shared_ptr<Layer> ready_;
  bool wanted_ = true;
  std::jthread thread_;
};

}  // namespace tercet::sandbox
