#pragma once

#include <filesystem>
#include <string>

#include "common/tool.h"

namespace tercet::sandbox {

struct Kernel {
  std::filesystem::path image;
  std::string release;
  std::filesystem::path modules;
};

// Reads the release from a vmlinuz, and looks for its modules around it.
Kernel inspect_kernel(const std::filesystem::path& image);

// Writes out the ELF program that a vmlinuz holds compressed.
void extract_elf_kernel(const std::filesystem::path& image, const std::filesystem::path& into);

// Unpacks the distribution's kernel for virtual machines in an empty folder, without installing it.
Kernel download_kernel(const std::filesystem::path& folder, const Progress& progress);

}  // namespace tercet::sandbox
