#include "deploy/shared_libraries.h"

#include <dlfcn.h>
#include <fnmatch.h>
#include <link.h>

#include <algorithm>
#include <array>

#include "common/encoding.h"
#include "common/error.h"

namespace tercet::agent {
namespace {

namespace fs = std::filesystem;

constexpr std::array kDriverLibraries{"libcuda.so*", "libnvidia-*", "libnvrm*", "libnvos.so*"};

// These choose their code by the processor that they find, so what is loaded here says little about another machine.
struct PluginFamily {
  const char* opener;
  const char* plugins;
};
constexpr std::array kPluginFamilies{
    PluginFamily{"libggml.so*", "libggml-*.so"},
    PluginFamily{"libmkl_rt.so*",
                 "libmkl_@(core|def|mc*|avx*|vml_*|intel_lp64|sequential|gnu_thread|intel_thread).so.*"}};

bool name_matches(const char* pattern, const std::string& name) {
  return fnmatch(pattern, name.c_str(), FNM_EXTMATCH) == 0;
}

// Adds what the loader lists for `file`, and returns the names that it could not find.
std::string add_needed(const fs::path& file, SharedLibraries& found) {
  require_program("ldd", "libc-bin");
  const auto listing = try_tool({.arguments = {"ldd", file.string()}, .environment = {"LC_ALL=C", "LD_PRELOAD="}});
  std::string missing;
  for (std::string_view line : split_text(listing.output, '\n')) {
    line = trim_space(line.substr(0, line.rfind(" (0x")));
    const std::size_t arrow = line.find(" => ");
    const std::string name = fs::path(line.substr(0, arrow)).filename();
    const std::string_view place = arrow == std::string_view::npos ? line : line.substr(arrow + 4);
    if (std::ranges::any_of(kDriverLibraries, [&](const char* driver) { return name_matches(driver, name); })) continue;
    if (place == "not found" && !found.files.contains(name)) missing += " " + name;
    if (!place.starts_with('/')) continue;
    found.files.emplace(name, place);
    if (line.starts_with('/') && name.starts_with("ld")) found.loader = name;
  }
  return missing;
}

std::vector<fs::path> plugins_of(const fs::path& program, const SharedLibraries& found) {
  std::vector<fs::path> plugins;
  for (const PluginFamily& family : kPluginFamilies)
    for (const auto& [name, file] : found.files) {
      if (!name_matches(family.opener, name)) continue;
      for (const fs::path& folder : {program.parent_path(), fs::canonical(file).parent_path()})
        for (const fs::directory_entry& candidate : fs::directory_iterator(folder))
          if (name_matches(family.plugins, candidate.path().filename()) &&
              std::ranges::none_of(found.files, [&](const auto& had) { return fs::equivalent(had.second, candidate); }))
            plugins.push_back(candidate);
    }
  return plugins;
}

}  // namespace

SharedLibraries find_shared_libraries(const fs::path& program, const std::map<std::string, fs::path>& opened,
                                      const Progress& progress) {
  SharedLibraries found;
  const auto require_needed = [&](const fs::path& file) {
    if (const std::string missing = add_needed(file, found); !missing.empty())
      throw Error(Fault::not_found, file.string() + " needs libraries that are not installed:" + missing);
  };
  require_needed(program);
  for (const auto& [name, file] : opened) {
    found.files.emplace(name, file);
    require_needed(file);
  }
  for (const fs::path& plugin : plugins_of(program, found)) {
    if (const std::string missing = add_needed(plugin, found); missing.empty())
      found.files.emplace(plugin.filename(), plugin);
    else
      progress("leaving out " + plugin.string() + ", which cannot load here either: it needs" + missing);
  }
  return found;
}

fs::path locate_library(const fs::path& name) {
  void* library = dlopen(name.c_str(), RTLD_LAZY | RTLD_LOCAL | RTLD_NODELETE);
  link_map* loaded = nullptr;
  if (library == nullptr || dlinfo(library, RTLD_DI_LINKMAP, static_cast<void*>(&loaded)) != 0)
    throw Error(Fault::not_found, "cannot pack " + name.string() + ": " + dlerror());  // NOLINT(concurrency-mt-unsafe)
  return loaded->l_name;
}

}  // namespace tercet::agent
