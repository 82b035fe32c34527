#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace tercet::sandbox::agent {

// What depmod wrote about the kernel's modules.
struct ModuleIndex {
  std::string dependencies;       // modules.dep
  std::string aliases;            // modules.alias
  std::string soft_dependencies;  // modules.softdep

  // The files to load for a module's name or an alias, each after those that it needs. Empty if it is unknown.
  std::vector<std::string> files_for(std::string_view name) const;
};

}  // namespace tercet::sandbox::agent
