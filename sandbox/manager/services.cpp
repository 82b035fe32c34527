#include "manager/services.h"

#include <fcntl.h>
#include <sys/file.h>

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

Fd lock_state_folder(const std::filesystem::path& state) {
  make_folder(state);
  // The folder gets subfolders that are emptied at each start, so it must not be one that holds somebody's files.
  for (const char* name : {"layers", "machines", "scratch"})
    if (std::filesystem::exists(state / name) && !std::filesystem::exists(state / "catalog.sqlite"))
      throw Error(Fault::invalid, state.string() + " has a folder called " + name +
                                      " but no catalog.sqlite, so it is not a sandbox server's state folder");
  Fd lock = open_file(state / "lock", O_RDWR | O_CREAT);
  if (flock(lock.get(), LOCK_EX | LOCK_NB) < 0)
    throw Error(Fault::conflict, "another server is using " + state.string());
  return lock;
}

}  // namespace

void check_shape(const Shape& shape) {
  check_between("the number of CPUs", shape.cpus, 1, 64);
  check_between("the memory in MiB", shape.memory_mib, 128, 256 * 1024);
  check_between("the disk in MiB", shape.disk_mib, 16, 1024 * 1024);
}

Services::Services(ManagerOptions given)
    : options(completed(std::move(given))),
      folder_lock(lock_state_folder(options.state)),
      catalog(options.state / "catalog.sqlite"),
      store(options.state),
      booter(options.cache, store, options.progress),
      network(Network::open(options.network, options.state / "network")),
      hypervisor(open_qemu({.machines = options.state / "machines",
                            .cache = options.cache,
                            .accelerator = options.accelerator,
                            .guest_system = [this] { return booter.system(); }},
                           *network, store)) {}

}  // namespace tercet::sandbox
