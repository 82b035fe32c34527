#pragma once

#include <filesystem>
#include <string_view>

#include "common/tool.h"

namespace tercet::sandbox {

// What every guest boots, whatever its image.
struct GuestSystem {
  std::filesystem::path kernel;
  std::filesystem::path initramfs;     // the agent as /init, and the modules that it needs to mount its disks
  std::filesystem::path modules_disk;  // EROFS, with what belongs in /lib/modules/<release>; under 1 GiB
};

// Builds it in the cache on first use, and again when the agent's bytes change.
GuestSystem prepare_guest_system(const std::filesystem::path& cache, std::string_view agent, const Progress& progress);

// The same with its kernel uncompressed, as Firecracker boots it. That file too is made in the cache on first use.
GuestSystem with_elf_kernel(GuestSystem system);

}  // namespace tercet::sandbox
