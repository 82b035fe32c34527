#include "manager/services.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include "manager/local_catalog.h"
#include "vm/choice.h"
#include "vm/qemu/qemu.h"

namespace tercet::sandbox {
namespace {

void check_between(const char* what, int value, int least, int most) {
  if (value < least || value > most)
    throw Error(Fault::invalid, std::string(what) + " must be from " + std::to_string(least) + " to " +
                                    std::to_string(most) + ", not " + std::to_string(value));
}

ManagerOptions completed(ManagerOptions options) {
  check_shape(options.shape);
  check_between("the number of spare machines", options.spare_machines, 0, 1024);
  options.state = std::filesystem::absolute(options.state);
  options.cache = std::filesystem::absolute(options.cache);
  if (!options.progress) options.progress = [](std::string_view) {};
  return options;
}

// Machines that a killed server left can be adopted only as they are.
ManagerOptions following_running_machines(ManagerOptions options) {
  const std::optional<MachineKind> running = kind_still_running(options.state / "machines");
  if (!running) return options;
  const auto follow = [](const char* flag, std::string& asked, const std::string& theirs) {
    if (asked != "auto" && asked != theirs)
      throw Error(Fault::invalid, std::string("sandboxes still run with ") + flag + " " + theirs +
                                      ". Start once with that, and stop the server, before changing it");
    asked = theirs;
  };
  follow("--hypervisor", options.hypervisor, hypervisor_name(*running));
  follow("--accelerator", options.accelerator, running->accelerator);
  follow("--network", options.network.mode, running->network);
  return options;
}

bool holds_layers(const std::filesystem::path& state) {
  return std::filesystem::exists(state / "layers") && !std::filesystem::is_empty(state / "layers");
}

}  // namespace

Fd lock_state_folder(const std::filesystem::path& state, bool for_member) {
  make_folder(state);
  if (access(state.c_str(), R_OK | W_OK | X_OK) < 0) throw_errno("use the state folder " + state.string());
  const bool is_member = std::filesystem::exists(state / kMemberFile);
  const bool is_single = std::filesystem::exists(state / "catalog.sqlite");
  if (is_member && !for_member)
    throw Error(Fault::invalid, state.string() + " belongs to a member of a fleet: give its --etcd and --s3");
  if (is_single && for_member)
    throw Error(Fault::invalid, state.string() + " holds a single server's sandboxes: give a member a new folder");
  // The folder gets subfolders that are emptied at each start, so it must not be one that holds somebody's files.
  for (const char* name : {"layers", "machines", "scratch"})
    if (std::filesystem::exists(state / name) && !is_single && !is_member)
      throw Error(Fault::invalid, state.string() + " has a folder called " + name +
                                      " but no catalog.sqlite, so it is not a sandbox server's state folder");
  Fd lock = open_file(state / "lock", O_RDWR | O_CREAT);
  if (flock(lock.get(), LOCK_EX | LOCK_NB) < 0)
    throw Error(Fault::conflict, "another server is using " + state.string());
  return lock;
}

void check_shape(const Shape& shape) {
  check_between("the number of CPUs", shape.cpus, 1, 64);
  check_between("the memory in MiB", shape.memory_mib, 128, 256 * 1024);
  check_between("the disk in MiB", shape.disk_mib, 16, 1024 * 1024);
}

Services::Services(ManagerOptions given)
    : folder_lock(given.fleet != nullptr ? Fd() : lock_state_folder(given.state, false)),
      options(following_running_machines(completed(std::move(given)))),
      admission(options.memory_budget_mib * kMiB, options.admission_wait),
      own_catalog(options.fleet != nullptr
                      ? nullptr
                      : std::make_unique<LocalCatalog>(options.state / "catalog.sqlite", holds_layers(options.state))),
      catalog(options.fleet != nullptr ? *options.fleet : *own_catalog),
      store(options.state, options.fleet != nullptr ? options.fleet->bucket() : nullptr, options.cache_mib * kMiB),
      booter(options.cache, store, options.progress),
      network(Network::open(options.network, options.state / "network")),
      hypervisor(open_hypervisor({.hypervisor = options.hypervisor,
                                  .machines = options.state / "machines",
                                  .cache = options.cache,
                                  .accelerator = options.accelerator,
                                  .guest_system = [this] { return booter.system(); },
                                  .progress = options.progress},
                                 *network, store)) {
  if (options.fleet != nullptr) options.fleet->upload_from(store);
}

}  // namespace tercet::sandbox
