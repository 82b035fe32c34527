#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>

#include "vm/hypervisor.h"

namespace tercet::sandbox {

struct QemuOptions {
  std::filesystem::path machines;
  std::filesystem::path cache;  // remembers the trial boot until the host restarts
  std::string accelerator;      // "auto" takes KVM if a trial boot works on it
  std::function<GuestSystem()> guest_system;
};

// Of the machines that a killed server has left in the folder.
std::optional<MachineKind> kind_still_running(const std::filesystem::path& machines);

std::unique_ptr<Hypervisor> open_qemu(const QemuOptions& options, Network& network, LayerStore& store);

}  // namespace tercet::sandbox
