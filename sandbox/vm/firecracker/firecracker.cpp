#include "vm/firecracker/firecracker.h"

#include <fcntl.h>
#include <unistd.h>

#include <sstream>
#include <thread>

#include "common/tool.h"
#include "vm/firecracker/firecracker_machine.h"
#include "vm/qemu/command_line.h"

namespace tercet::sandbox {
namespace {

constexpr const char* kFirecrackerBoard = "1";
constexpr std::chrono::seconds kFirecrackerTrialLimit{5};

std::string release_text(FirecrackerRelease release) {
  return std::to_string(release.first) + '.' + std::to_string(release.second);
}

std::filesystem::path firecracker_program(const std::string& name) {
  const std::optional<std::filesystem::path> found = find_program(name);
  if (!found) throw Error(Fault::unavailable, "there is no program called " + name + " in PATH");
  return std::filesystem::canonical(*found);
}

// Both programs print their name, and then a word such as v1.12.1.
std::string firecracker_version(const std::filesystem::path& program) {
  std::string name;
  std::string version;
  std::istringstream(run_tool({.arguments = {program, "--version"}, .limit = std::chrono::seconds(60)})) >> name >>
      version;
  version.erase(0, 1);
  if (const FirecrackerRelease release = release_of(version);
      release < kOldestFirecracker || release > kNewestFirecracker)
    throw Error(Fault::unavailable, program.string() + " is version \"" + version + "\", and sandboxes need one from " +
                                        release_text(kOldestFirecracker) + " to " + release_text(kNewestFirecracker));
  return version;
}

class Firecracker final : public Hypervisor {
 public:
  Firecracker(const HypervisorOptions& options, Network& network, LayerStore& store)
      : host_{{firecracker_program("firecracker"), firecracker_program("jailer"),
               memory_file("tercet-keeper", firecracker_keeper_program())},
              options.machines,
              {.accelerator = "kvm", .cpu = cpu_description("kvm"), .network = network.mode()},
              network,
              WarmDrafts(store),
              OriginFiles(store)} {
    host_.kind.version = firecracker_version(host_.programs.firecracker);
    if (const std::string other = firecracker_version(host_.programs.jailer); other != host_.kind.version)
      throw Error(Fault::unavailable, "the jailer is version " + other + ", and Firecracker " + host_.kind.version);
    // Releases do not read one another's device state.
    host_.kind.hypervisor = "firecracker-" + release_text(release_of(host_.kind.version)) + '/' + kFirecrackerBoard;

    if (options.accelerator == "tcg") throw Error(Fault::unavailable, "it needs KVM, and the accelerator is tcg");
    if (geteuid() != 0 || network.mode() != "namespaces")
      throw Error(Fault::unavailable, "its jailer needs root, and its guests the network mode namespaces");
    open_file("/dev/fuse", O_RDWR);
    make_folder(options.machines);
    if (options.accelerator == "auto") {
      open_file("/dev/kvm", O_RDWR);
      try_to_boot(with_elf_kernel(options.guest_system()));
      reason_ = "a trial boot on KVM worked";
    }
  }

  const MachineKind& kind() const override { return host_.kind; }
  const std::string& accelerator_reason() const override { return reason_; }

  std::unique_ptr<Machine> boot(const GuestSystem& system, const Snapshot& disk) override {
    const GuestSystem bootable = with_elf_kernel(system);
    return std::make_unique<FirecrackerMachine>(host_, disk.shape, &bootable, &disk);
  }

  std::unique_ptr<Machine> prepare(const Shape& shape) override {
    return std::make_unique<FirecrackerMachine>(host_, shape, nullptr, nullptr);
  }

  std::unique_ptr<Machine> adopt(const std::string& id, const Snapshot& head) override {
    std::optional<Occupant> occupant = occupant_of(host_.machines / id);
    if (!occupant) return nullptr;
    const int network_slot = occupant->network_slot;
    auto machine = std::make_unique<FirecrackerMachine>(host_, id, std::move(*occupant));
    bool alive = false;
    try {
      alive = machine->take_over(network_slot, head);
    } catch (const Error&) {
      leave_running(std::move(machine));
      throw;
    }
    if (alive) return machine;
    const std::scoped_lock lock(mutex_);
    lost_.push_back(std::move(machine));
    return nullptr;
  }

  // All keepers end first: a VMM may be waiting for a page of a file that another machine's keeper holds too.
  void sweep(const std::function<bool(const std::string&)>& keep) override {
    std::vector<std::filesystem::path> unclaimed;
    for (const auto& entry : std::filesystem::directory_iterator(host_.machines))
      if (!keep(entry.path().filename())) unclaimed.push_back(entry.path());
    for (const std::filesystem::path& path : unclaimed) end_keeper_of(path);
    const std::scoped_lock lock(mutex_);
    lost_.clear();
    for (const std::filesystem::path& path : unclaimed) {
      const MachineFolder folder(path);
      if (auto occupant = occupant_of(path)) occupant->process.kill();
    }
  }

 private:
  void try_to_boot(const GuestSystem& system) {
    FirecrackerMachine machine(host_, {.memory_mib = 256}, &system, nullptr);
    const Deadline deadline = Clock::now() + kFirecrackerTrialLimit;
    for (std::optional<std::string> ending; machine.console().find("Run /init") == std::string::npos;) {
      if (ending) throw Error(Fault::unavailable, "a trial boot failed: " + *ending);
      if (Clock::now() > deadline)
        throw Error(Fault::unavailable,
                    "a trial boot did not finish in " + std::to_string(kFirecrackerTrialLimit.count()) + " s");
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      ending = machine.ending();
    }
  }

  FirecrackerHost host_;
  std::string reason_ = "it was asked for, or machines that still run have it";
  std::mutex mutex_;
  std::vector<std::unique_ptr<Machine>> lost_;  // until the sweep
};

}  // namespace

std::unique_ptr<Hypervisor> open_firecracker(const HypervisorOptions& options, Network& network, LayerStore& store) {
  return std::make_unique<Firecracker>(options, network, store);
}

}  // namespace tercet::sandbox
