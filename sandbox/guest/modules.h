#pragma once

#include <string>
#include <string_view>

namespace tercet::sandbox::agent {

std::string modules_folder();  // /lib/modules/<release>

// Those in the initramfs, in the order of their names. It removes them, since they take memory.
void load_boot_modules();

// What modprobe does: the kernel runs the agent's program for this, so that it works in any image.
bool load_module_on_demand(std::string_view name);

// Devices such as /dev/loop-control and /dev/fuse, whose first use loads their module.
void create_module_devices();

}  // namespace tercet::sandbox::agent
