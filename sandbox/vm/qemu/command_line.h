#pragma once

#include <string>
#include <vector>

#include "snapshot/snapshot.h"

namespace tercet::sandbox {

enum class Start : std::uint8_t { boot, trial_boot, restore };

// The virtual board. Saved device state depends on every device here, so a change needs a new revision, in which the
// snapshots of every earlier one still restore.
inline constexpr const char* kBoard = "qemu-microvm/2";
// It lacked the last device, the balloon. Its guests restore on kBoard, and never notice that one.
inline constexpr const char* kFirstBoard = "qemu-microvm/1";

// What the guest's CPU is, for the manifest.
std::string cpu_description(const std::string& accelerator);
// QEMU's arguments, after its name. They refer to the descriptors of preload.h, and to files in its working folder.
std::vector<std::string> qemu_arguments(const MachineKind& kind, const Shape& shape, Start start);

}  // namespace tercet::sandbox
