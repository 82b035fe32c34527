#include "vm/qemu/qemu.h"

#include <fcntl.h>
#include <unistd.h>

#include <sstream>
#include <thread>

#include "common/error.h"
#include "common/tool.h"
#include "vm/qemu/preload.h"
#include "vm/qemu/qemu_machine.h"

namespace tercet::sandbox {
namespace {

constexpr std::chrono::seconds kTrialLimit{5};

std::string qemu_version(const std::filesystem::path& program) {
  std::istringstream words(run_tool({.arguments = {program, "--version"}}));
  std::string word;
  while (words >> word && word != "version") continue;
  words >> word;
  std::pair<int, int> number;
  char dot = 0;
  std::istringstream(word) >> number.first >> dot >> number.second;
  if (number < std::pair(7, 2))
    throw Error(Fault::unavailable,
                program.string() + " is version " + word + ", and sandboxes need QEMU 7.2 or later");
  return word;
}

// Sealed, since every VMM holds this one file.
Fd preload_file() {
  Fd file = memory_file("tercet-preload", qemu_preload_library());
  checked(fcntl(file.get(), F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_GROW | F_SEAL_SHRINK | F_SEAL_SEAL), "seal a library");
  return file;
}

class Qemu final : public Hypervisor {
 public:
  Qemu(const QemuOptions& options, Network& network, LayerStore& store)
      : host_{require_program("qemu-system-x86_64", "qemu-system-x86"),
              options.machines,
              {.hypervisor = kBoard, .network = network.mode()},
              preload_file(),
              network,
              WarmDrafts(store)} {
    make_folder(options.machines);
    host_.kind.version = qemu_version(host_.program);
    if (options.accelerator == "auto") {
      const std::string obstacle = kvm_obstacle(options);
      use(obstacle.empty() ? "kvm" : "tcg");
      reason_ = obstacle.empty() ? "a trial boot on KVM worked" : obstacle;
    } else if (options.accelerator == "kvm" || options.accelerator == "tcg") {
      use(options.accelerator);
      reason_ = "it was asked for, or machines that still run have it";
    } else {
      throw Error(Fault::invalid, "the accelerator must be auto, kvm or tcg, not \"" + options.accelerator + '"');
    }
  }

  const MachineKind& kind() const override { return host_.kind; }
  const std::string& accelerator_reason() const override { return reason_; }

  std::unique_ptr<Machine> boot(const GuestSystem& system, const Snapshot& disk) override {
    return std::make_unique<QemuMachine>(host_, disk.shape, Start::boot, &system, &disk);
  }

  std::unique_ptr<Machine> prepare(const Shape& shape) override {
    return std::make_unique<QemuMachine>(host_, shape, Start::restore, nullptr, nullptr);
  }

  std::unique_ptr<Machine> adopt(const std::string& id, const Snapshot& head) override {
    std::optional<Occupant> occupant = occupant_of(host_.machines / id);
    if (!occupant) return nullptr;
    const int network_slot = occupant->network_slot;
    auto machine = std::make_unique<QemuMachine>(host_, id, std::move(*occupant));
    try {
      return machine->take_over(network_slot, head) ? std::move(machine) : nullptr;
    } catch (const Error&) {
      leave_running(std::move(machine));
      throw;
    }
  }

  void sweep(const std::function<bool(const std::string&)>& keep) override {
    for (const auto& entry : std::filesystem::directory_iterator(host_.machines)) {
      if (keep(entry.path().filename())) continue;
      const MachineFolder folder(entry.path());
      if (auto occupant = occupant_of(folder.path())) occupant->process.kill();
    }
  }

 private:
  void use(const std::string& accelerator) {
    host_.kind.accelerator = accelerator;
    host_.kind.cpu = cpu_description(accelerator);
  }

  // Some clouds offer a /dev/kvm on which ordinary kernels do not boot, so only a boot decides.
  std::string trial_boot(const GuestSystem& system) {
    use("kvm");
    try {
      QemuMachine machine(host_, {.memory_mib = 256}, Start::trial_boot, &system, nullptr);
      for (const Deadline deadline = Clock::now() + kTrialLimit; Clock::now() < deadline;) {
        const std::optional<std::string> ending = machine.ending();
        if (machine.console().find("Run /init as init process") != std::string::npos) return {};
        if (ending) return "a trial boot on KVM failed: " + *ending;
        std::this_thread::sleep_for(std::chrono::milliseconds(20));
      }
      return "a trial boot on KVM did not finish in " + std::to_string(kTrialLimit.count()) + " s";
    } catch (const Error& error) {
      if (error.fault() == Fault::no_space) throw;
      return std::string("a trial boot on KVM failed: ") + error.what();
    }
  }

  std::string kvm_obstacle(const QemuOptions& options) {
    try {
      open_file("/dev/kvm", O_RDWR);
    } catch (const Error& error) {
      return error.what();
    }
    const std::filesystem::path memo = options.cache / ("kvm-trial-" + std::to_string(geteuid()));
    const std::string key = host_.kind.version + " " + read_file("/proc/sys/kernel/random/boot_id");
    if (std::filesystem::exists(memo))
      if (const std::string known = read_file(memo); known.starts_with(key)) return known.substr(key.size());
    std::string obstacle = trial_boot(options.guest_system());
    replace_file(memo, key + obstacle);
    return obstacle;
  }

  QemuHost host_;
  std::string reason_;
};

}  // namespace

std::optional<MachineKind> kind_still_running(const std::filesystem::path& machines) {
  if (!std::filesystem::exists(machines)) return std::nullopt;
  for (const auto& entry : std::filesystem::directory_iterator(machines)) {
    if (auto occupant = occupant_of(entry.path())) {
      occupant->process.release();
      return occupant->kind;
    }
  }
  return std::nullopt;
}

std::unique_ptr<Hypervisor> open_qemu(const QemuOptions& options, Network& network, LayerStore& store) {
  return std::make_unique<Qemu>(options, network, store);
}

}  // namespace tercet::sandbox
