#pragma once

#include <filesystem>

#include "common/fd.h"

namespace tercet {

// A new folder inside `parent`, removed with the object.
struct ScratchFolder {
  explicit ScratchFolder(const std::filesystem::path& parent) : path(parent / ("tercet-" + to_hex(random_bytes(12)))) {
    make_folder(path);
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }

  const std::filesystem::path path;
};

}  // namespace tercet
