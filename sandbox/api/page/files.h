#pragma once

#include <span>
#include <string_view>

namespace tercet::sandbox {

struct PageFile {
  std::string_view name;
  std::string_view text;
};

// The files of this folder that the build puts into the program.
std::span<const PageFile> page_files();

}  // namespace tercet::sandbox
