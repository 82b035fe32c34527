#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "manager/admission.h"
#include "manager/booter.h"
#include "manager/catalog.h"
#include "manager/manager.h"
#include "manager/spare_pool.h"

namespace tercet::sandbox {

// What one state folder's sandboxes and templates share, in the order in which it is set up.
struct Services {
  explicit Services(ManagerOptions given);

  Fd folder_lock;
  const ManagerOptions options;
  Admission admission;
  Catalog catalog;
  LayerStore store;
  Booter booter;
  std::unique_ptr<Network> network;
  std::unique_ptr<Hypervisor> hypervisor;
  std::unique_ptr<SparePool> spares;  // made after adoption
  std::mutex naming;                  // held from reading a built template's entries to changing them
  std::atomic<std::uint64_t> crashes = 0;
};

void check_shape(const Shape& shape);

}  // namespace tercet::sandbox
