#include "vm/machine_folder.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <array>
#include <sstream>

namespace tercet::sandbox {
namespace {

constexpr const char* kOccupantFile = "process1";  // the digit is the format's version

auto lines_of(auto& kind) {
  return std::array{&kind.hypervisor, &kind.version, &kind.accelerator, &kind.cpu, &kind.network};
}

}  // namespace

MachineFolder::~MachineFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

void MachineFolder::record(const Process& process, int network_slot, const MachineKind& kind) const {
  std::string text;
  for (const std::string* line : lines_of(kind)) text += *line + "\n";
  write_all(open_file(path_ / kOccupantFile, O_WRONLY | O_CREAT).get(),
            text + std::to_string(network_slot) + "\n" + process.identity());
}

bool belongs_to(const Process& process, const std::filesystem::path& folder) {
  const auto same = [&](const char* link, const std::filesystem::path& file) {
    struct stat theirs{};
    struct stat ours{};
    return stat(("/proc/" + std::to_string(process.pid()) + link).c_str(), &theirs) == 0 &&
           stat(file.c_str(), &ours) == 0 && theirs.st_dev == ours.st_dev && theirs.st_ino == ours.st_ino;
  };
  return same("/cwd", folder) || same("/fd/1", folder / kOutputPipe);
}

std::optional<Occupant> occupant_of(const std::filesystem::path& folder) {
  if (!std::filesystem::exists(folder / kOccupantFile)) return std::nullopt;
  Occupant occupant;
  std::istringstream text(read_file(folder / kOccupantFile));
  for (std::string* line : lines_of(occupant.kind)) std::getline(text, *line);
  std::string identity;
  std::getline(text >> occupant.network_slot >> std::ws, identity, '\0');

  std::optional<Process> process = Process::adopt(identity);
  if (!process) return std::nullopt;
  if (belongs_to(*process, folder)) {
    occupant.process = std::move(*process);
    return occupant;
  }
  process->release();
  return std::nullopt;
}

}  // namespace tercet::sandbox
