#pragma once

#include <filesystem>
#include <memory>
#include <mutex>

#include "protocol/guest_link.h"
#include "vm/hypervisor.h"

namespace tercet::sandbox {

// Cold boots, which only templates and sandboxes paused without their memory need. Thread-safe.
class Booter {
 public:
  Booter(std::filesystem::path cache, LayerStore& store, Progress progress);

  GuestSystem system();
  Snapshot with_modules(Snapshot disk);
  // Returns once the agent has answered on `link`. The error quotes the guest's console.
  std::unique_ptr<Machine> boot(Hypervisor& hypervisor, const Snapshot& disk, GuestLink& link,
                                const GuestIdentity& identity);

 private:
  std::filesystem::path cache_;
  LayerStore& store_;
  Progress progress_;
  std::mutex mutex_;
  std::shared_ptr<Layer> modules_;
  std::filesystem::path modules_source_;
};

}  // namespace tercet::sandbox
