#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "common/tool.h"

namespace tercet::agent {

struct SharedLibraries {
  std::string loader;                                  // its name among `files`; empty for a static program
  std::map<std::string, std::filesystem::path> files;  // by the name that they are asked for
};

// What an ELF program needs in order to run on another machine of this architecture: the loader, its libraries, the
// plug-ins that these are known to open, and `opened`, which the program itself opens. A GPU's driver is left out,
// since it must match the other machine's kernel. A missing library is Fault::not_found.
SharedLibraries find_shared_libraries(const std::filesystem::path& program,
                                      const std::map<std::string, std::filesystem::path>& opened,
                                      const Progress& progress);

// The file that dlopen takes for this path or bare name. Fault::not_found if it cannot load.
std::filesystem::path locate_library(const std::filesystem::path& name);

}  // namespace tercet::agent
