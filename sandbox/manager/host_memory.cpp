#include "manager/host_memory.h"

#include <algorithm>
#include <optional>
#include <sstream>
#include <string>

#include "common/error.h"
#include "common/fd.h"

namespace tercet::sandbox {
namespace {

// A kernel may lack control groups, and a group may lack the controller.
std::string text_if_present(const std::filesystem::path& file) try {
  return std::filesystem::exists(file) ? read_file(file) : "";
} catch (const std::exception&) {
  return {};
}

std::optional<std::uint64_t> leading_number(const std::string& text) {
  std::uint64_t number = 0;
  return std::istringstream(text) >> number ? std::optional(number) : std::nullopt;
}

std::uint64_t number_labelled(const std::string& lines, const std::string& label) {
  const std::size_t at = ('\n' + lines).find('\n' + label);
  return at == std::string::npos ? 0 : leading_number(lines.substr(at + label.size(), 32)).value_or(0);
}

bool names_memory(const std::string& controllers) {
  return (',' + controllers + ',').find(",memory,") != std::string::npos;
}

// The lines are ID:CONTROLLERS:PATH.
std::optional<std::filesystem::path> own_group(const std::string& memberships, bool unified) {
  std::istringstream lines(memberships);
  for (std::string id, controllers, path;
       std::getline(lines, id, ':') && std::getline(lines, controllers, ':') && std::getline(lines, path);)
    if (unified ? controllers.empty() : names_memory(controllers)) return path;
  return std::nullopt;
}

}  // namespace

HostMemory::HostMemory(std::filesystem::path proc) : proc_(std::move(proc)) {
  const std::string memberships = text_if_present(proc_ / "self/cgroup");
  std::istringstream mounts(text_if_present(proc_ / "self/mountinfo"));
  for (std::string line; std::getline(mounts, line);) {
    std::string skipped;
    std::string root;
    std::string mount_point;
    std::string type;
    std::string options;
    std::istringstream(line) >> skipped >> skipped >> skipped >> root >> mount_point;
    std::istringstream(line.substr(line.find(" - ") + 3)) >> type >> skipped >> options;
    const bool unified = type == "cgroup2";
    if (!unified && (type != "cgroup" || !names_memory(options))) continue;
    const auto group = own_group(memberships, unified);
    if (!group) continue;

    std::filesystem::path folder = mount_point;
    groups_.push_back({folder, unified});
    for (const std::filesystem::path& name : group->lexically_relative(root)) {
      if (name == "." || name == "..") break;
      groups_.push_back({folder /= name, unified});
    }
  }
}

HostMemory::Reading HostMemory::read() const {
  const std::string machine = read_file(proc_ / "meminfo");
  const std::uint64_t installed = number_labelled(machine, "MemTotal:") * 1024;
  Reading reading{installed, number_labelled(machine, "MemAvailable:") * 1024};
  for (const auto& [folder, unified] : groups_) {
    const auto setting = [&folder](const char* name) { return leading_number(text_if_present(folder / name)); };
    const std::uint64_t limit =
        unified ? std::min(setting("memory.max").value_or(installed), setting("memory.high").value_or(installed))
                : setting("memory.limit_in_bytes").value_or(installed);
    if (limit >= installed) continue;

    const std::string details = text_if_present(folder / "memory.stat");
    const std::string prefix = unified ? "" : "total_";
    const std::uint64_t cache =
        number_labelled(details, prefix + "active_file ") + number_labelled(details, prefix + "inactive_file ");
    const std::uint64_t used = setting(unified ? "memory.current" : "memory.usage_in_bytes").value_or(0);
    reading.total = std::min(reading.total, limit);
    reading.available = std::min(reading.available, limit - std::min(limit, used - std::min(used, cache)));
  }
  return reading;
}

}  // namespace tercet::sandbox
