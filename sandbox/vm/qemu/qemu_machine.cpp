#include "vm/qemu/qemu_machine.h"

#include <fcntl.h>
#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <nlohmann/json.hpp>
#include <sstream>

#include "common/error.h"
#include "os/tether.h"
#include "os/unix_socket.h"
#include "vm/qemu/preload.h"

namespace tercet::sandbox {
namespace {

constexpr std::size_t kMostDeviceBytes = 16 * kMiB;
constexpr std::size_t kKeptConsoleBytes = 32768;
constexpr std::uint64_t kProbedGuestAddress = 0x100000;  // below this lie the BIOS's windows

std::vector<std::pair<int, std::uint64_t>> vmm_limits(const Shape& shape, bool has_own_account) {
  std::vector<std::pair<int, std::uint64_t>> limits{
      {RLIMIT_CORE, 0},
      {RLIMIT_FSIZE, kMiB},
      {RLIMIT_NOFILE, 4096},  // user-mode networking holds a socket for each connection
      {RLIMIT_AS, (shape.memory_mib + 2048 + 128 * shape.cpus) * kMiB}};
  if (has_own_account) limits.emplace_back(RLIMIT_NPROC, 128 + shape.cpus);
  return limits;
}

std::string drain_device_state(int pipe) {
  fcntl(pipe, F_SETPIPE_SZ, 64 * kPageBytes);  // so that the rest comes at once
  std::string state;
  const Deadline deadline = Qmp::deadline();
  for (;;) {
    std::array<char, 16384> block;
    if (!wait_for(pipe, POLLIN, deadline)) throw Error(Fault::unavailable, "QEMU did not finish saving its devices");
    const ssize_t count = checked(read(pipe, block.data(), block.size()), "read the device state");
    if (count == 0) return state;
    state.append(block.data(), count);
    if (state.size() > kMostDeviceBytes) throw Error(Fault::unavailable, "QEMU's device state is too large");
  }
}

}  // namespace

QemuMachine::QemuMachine(const QemuHost& host, const Shape& shape, Start start, const GuestSystem* system,
                         const Snapshot* disk)
    : host_(host),
      id_(to_hex(random_bytes(8))),
      kind_(host.kind),
      shape_(shape),
      folder_(host.machines / id_),
      slot_(host.network.acquire()) {
  make_folder(folder_.path());
  if (disk != nullptr) disk_ = std::make_shared<Disk>(folder_.path(), disk->disk_bytes, disk->disk);
  disk_server_ = std::make_unique<NbdServer>(folder_ / "disk", disk_);
  launch(start, system);
}

QemuMachine::QemuMachine(const QemuHost& host, std::string id, Occupant occupant)
    : host_(host),
      id_(std::move(id)),
      kind_(std::move(occupant.kind)),
      folder_(host.machines / id_),
      process_(std::move(occupant.process)) {}

bool QemuMachine::take_over(int network_slot, const Snapshot& head) try {
  shape_ = head.shape;
  slot_ = host_.network.adopt(network_slot, process_.pid());
  disk_ = std::make_shared<Disk>(folder_.path(), head.disk_bytes, head.disk);
  disk_server_ = std::make_unique<NbdServer>(folder_ / "disk", disk_);
  struct stat owner{};
  checked(stat((folder_ / "devices").c_str(), &owner), "examine a machine's folder");
  if (owner.st_uid != geteuid()) account_ = owner.st_uid;
  hand_to_vmm(folder_ / "disk");

  // The last server may have died as it began a capture, and then QEMU waits for somewhere to save its devices.
  const Fd sink = open_file(folder_ / "devices", O_RDONLY | O_NONBLOCK);
  fcntl(sink.get(), F_SETPIPE_SZ, kMiB);
  take_control(connect_to(folder_ / "qmp"), connect_to(folder_ / "mapper", SOCK_SEQPACKET));
  memory_->adopt(head.memory);
  qmp_->execute("cont");
  return true;
} catch (const std::exception& error) {
  if (process_.wait(Clock::now() + std::chrono::seconds(1))) return false;
  throw Error(Fault::unavailable, "cannot take over the VMM with process id " + std::to_string(process_.pid()) + ": " +
                                      error.what() +
                                      ". It runs on. If you end it, its sandbox goes back to its last snapshot");
}

void QemuMachine::launch(Start start, const GuestSystem* system) {
  Launch vmm{.program = host_.program,
             .arguments = qemu_arguments(kind_, shape_, start),
             .environment = {"MALLOC_ARENA_MAX=1", "LD_PRELOAD=/proc/self/fd/" + std::to_string(kPreloadFd)},
             .folder = folder_.path(),
             .network_namespace = slot_->plug().network_namespace,
             .limits = vmm_limits(shape_, geteuid() == 0),
             .detached = true};
  vmm.arguments.insert(vmm.arguments.begin(), {host_.program.string(), "-name", "tercet-" + id_});

  if (geteuid() == 0) {
    account_ = kFirstVmmAccount + slot_->number();
    vmm.account = {*account_, *account_};
    checked(chmod(folder_.path().c_str(), 0711), "open a machine's folder to its VMM");
  }
  hand_to_vmm(folder_ / "disk");
  renew_device_pipe();

  const Fd nothing = open_file("/dev/null", O_RDWR);
  vmm.descriptors.assign(kVmmDescriptorCount, nothing.get());
  std::vector<Fd> given;
  const auto give = [&](VmmDescriptor number, Fd fd) {
    vmm.descriptors[number] = given.emplace_back(std::move(fd)).get();
  };
  errors_ = memory_file("errors");
  incoming_ = memory_file("incoming");
  vmm.descriptors[STDERR_FILENO] = errors_.get();
  vmm.descriptors[kIncomingFd] = incoming_.get();
  vmm.descriptors[kPreloadFd] = host_.preload.get();
  give(kMapperFd, listen_at(folder_ / "mapper", SOCK_SEQPACKET));
  give(kQmpFd, listen_at(folder_ / "qmp"));
  give(kAgentFd, listen_at(folder_ / "agent"));
  if (kind_.accelerator == "kvm") give(kKvmFd, open_file("/dev/kvm", O_RDWR));
  if (system != nullptr) {  // copies, which the VMM's account may open whatever the cache's permissions
    give(kKernelFd, memory_file("kernel", read_file(system->kernel)));
    give(kInitramfsFd, memory_file("initramfs", read_file(system->initramfs)));
  }
  if (const NetworkPlug plug = slot_->plug(); plug.tap >= 0) {
    vmm.descriptors[kTapFd] = plug.tap;
  } else {
    vmm.descriptors[kGuardLibraryFd] = plug.guard_library;
    vmm.descriptors[kGuardRulesFd] = plug.guard_rules;
    vmm.environment.back() += ":/proc/self/fd/" + std::to_string(kGuardLibraryFd);
    vmm.environment.push_back("TERCET_GUARD_FD=" + std::to_string(kGuardRulesFd));
  }

  // Connected first: if we die at any later moment, the VMM sees a hang-up and ends.
  Fd mapper = connect_to(folder_ / "mapper", SOCK_SEQPACKET);
  Fd qmp = connect_to(folder_ / "qmp");
  agent_ = connect_to(folder_ / "agent");
  const Fd tether = open_tether(host_.machines.parent_path());
  if (tether) vmm.descriptors[kTetherFd] = tether.get();
  process_ = spawn(vmm);
  given.clear();
  try {
    tie_tether(tether, process_.pid());
    folder_.record(process_, slot_->number(), kind_);
    take_control(std::move(qmp), std::move(mapper));
    // The dynamic linker only warns about a library that it cannot preload, and the guest would be unguarded.
    if (last_words().find("cannot be preloaded") != std::string::npos)
      throw Error(Fault::internal, "a library is missing");
  } catch (const Error& error) {
    throw Error(error.fault(), std::string("cannot start QEMU: ") + error.what() + last_words());
  }
}

void QemuMachine::take_control(Fd qmp, Fd mapper) {
  qmp_ = std::make_unique<Qmp>(std::move(qmp));
  const std::string answer =
      qmp_->execute("human-monitor-command", {{"command-line", "gpa2hva " + std::to_string(kProbedGuestAddress)}})
          .dump();
  std::uint64_t address = 0;
  if (const std::size_t at = answer.rfind(" is 0x"); at != std::string::npos)
    std::istringstream(answer.substr(at + 4)) >> std::hex >> address;
  if (address == 0) throw Error(Fault::unavailable, "QEMU did not say where the guest's memory is: " + answer);
  memory_ = std::make_unique<GuestMemory>(process_.pid(), std::move(mapper),
                                          Range{address - kProbedGuestAddress, shape_.memory_mib * kMiB});
}

std::string QemuMachine::last_words() const {
  if (!errors_) return {};
  const std::uint64_t size = file_size(errors_.get());
  std::string text(std::min<std::uint64_t>(size, 1000), '\0');
  read_at(errors_.get(), text, size - text.size());
  text.erase(text.find_last_not_of('\n') + 1);
  return text.empty() ? text : " (" + text + ")";
}

Fd QemuMachine::connect_agent() { return agent_ ? std::move(agent_) : connect_to(folder_ / "agent"); }

void QemuMachine::restore(const Snapshot& snapshot) {
  MachineKind saved = snapshot.kind;
  if (saved.hypervisor == kFirstBoard) saved.hypervisor = kBoard;
  if (const std::string differences = saved.differences_from(kind_); !differences.empty())
    throw Error(Fault::conflict, "this server cannot restore the snapshot: " + differences);
  shape_ = snapshot.shape;
  disk_ = std::make_shared<Disk>(folder_.path(), snapshot.disk_bytes, snapshot.disk);
  disk_server_->insert(disk_);
  memory_->map(snapshot.memory);

  std::string devices(snapshot.devices.extents().back().end(), '\0');
  snapshot.devices.read(devices, 0);
  write_at(incoming_.get(), devices, 0);
  incoming_.reset();
  try {
    qmp_->execute("migrate-incoming", {{"uri", "fd:" + std::to_string(kIncomingFd)}});
    qmp_->await_event("RESUME");
  } catch (const Error& error) {
    throw Error(error.fault(), "QEMU " + kind_.version + " cannot restore what QEMU " + snapshot.kind.version +
                                   " saved: " + error.what() + last_words());
  }
}

// When a save is cut short, QEMU leaves its end open, and the bytes in it would pass for the next save's.
void QemuMachine::renew_device_pipe() const {
  const std::filesystem::path fresh = folder_ / "devices.new";
  unlink(fresh.c_str());
  checked(mkfifo(fresh.c_str(), 0600), "create a pipe for the device state");
  hand_to_vmm(fresh);
  checked(rename(fresh.c_str(), (folder_ / "devices").c_str()), "replace the pipe for the device state");
}

void QemuMachine::hand_to_vmm(const std::filesystem::path& file) const {
  if (account_) checked(chown(file.c_str(), *account_, *account_), "hand a file to the VMM's own account");
}

void QemuMachine::await_disk() {
  disk_->finish_reads();
  if (late_sink_) qmp_->execute("query-status");  // which it answers after that save
  late_sink_.reset();
}

// QEMU is asked to save its devices to a pipe that is too small for them. It stops the guest, finishes disk requests,
// and blocks with its main lock held, so that no device can touch memory, until the pipe is drained or closed. Then it
// restarts the guest. Unlike with `stop` and `cont`, it does so even if we have been killed.
Fd QemuMachine::freeze_in_device_save() {
  renew_device_pipe();
  Fd pipe = open_file(folder_ / "devices", O_RDONLY | O_NONBLOCK);
  checked(fcntl(pipe.get(), F_SETPIPE_SZ, kPageBytes), "shrink a pipe");
  qmp_->send("xen-save-devices-state", {{"filename", "devices"}, {"live", false}});
  const Deadline deadline = Qmp::deadline();
  while (Clock::now() < deadline) {
    std::array<pollfd, 2> ends{{{pipe.get(), POLLIN, 0}, {qmp_->socket(), POLLIN, 0}}};
    poll(ends.data(), ends.size(), 1000);
    if (ends[0].revents != 0) return pipe;
    if (qmp_->has_reply()) qmp_->await_reply();  // a refusal, which throws
  }
  if (disk_->is_reading()) {  // it began after await_disk(), and is no reason to lose the guest
    fcntl(pipe.get(), F_SETPIPE_SZ, kMiB);
    late_sink_ = std::move(pipe);
    throw Error(Fault::unavailable, "the guest's disk is waiting for S3");
  }
  process_.kill();  // it would later wait for ever for the pipe's reader
  throw Error(Fault::unavailable, "QEMU did not stop the guest in time");
}

Snapshot QemuMachine::empty_snapshot() const { return {.kind = kind_, .shape = shape_, .disk_bytes = disk_->size()}; }

Capture QemuMachine::capture(After after) {
  await_disk();
  const std::shared_ptr<Layer> draft = host_.drafts.take();
  Capture result{.snapshot = empty_snapshot()};
  memory_->forget_freed();
  const Clock::time_point start = Clock::now();
  if (after == After::hold) qmp_->execute("stop");

  const Fd pipe = freeze_in_device_save();
  std::exception_ptr failure;
  try {
    result.snapshot.memory = memory_->save(draft);
    result.snapshot.disk = disk_->freeze();
  } catch (const std::exception&) {
    failure = std::current_exception();  // QEMU finishes first, so that the guest runs when we return
  }
  std::string devices;
  try {
    if (!failure && after == After::run) memory_->map(result.snapshot.memory, pipe.get());
    devices = drain_device_state(pipe.get());
    qmp_->await_reply();
  } catch (const std::exception&) {
    process_.kill();  // neither its memory nor its pipe is in a known state
    throw;
  }
  if (failure) std::rethrow_exception(failure);
  result.stall = std::chrono::duration_cast<std::chrono::microseconds>(Clock::now() - start);

  if (devices.size() <= kPageBytes)
    throw Error(Fault::internal, "QEMU's device state is too small to have held it still");
  result.snapshot.devices.assign({{0, devices.size()}, draft, draft->append(devices)});
  return result;
}

Snapshot QemuMachine::capture_disk() {
  await_disk();
  qmp_->execute("stop");
  Snapshot snapshot = empty_snapshot();
  snapshot.disk = disk_->freeze();
  return snapshot;
}

void QemuMachine::rebase(const Snapshot& stored) {
  if (stored.has_memory()) memory_->rebase(stored.memory);
  disk_->rebase(stored.disk);
}

void QemuMachine::hold() try {
  held_ = true;
  qmp_->send("stop", nlohmann::json::object());
} catch (const Error& error) {
  spdlog::debug("machine {} is past holding: {}", id_, error.what());  // ending() will tell
}

void QemuMachine::release() {
  held_ = false;
  qmp_->execute("cont");
}

std::optional<std::string> QemuMachine::ending() {
  try {
    if (qmp_->take_event("SHUTDOWN")) {
      console();
      process_.kill();
      return "its kernel panicked or shut down";
    }
    if (qmp_->take_event("BLOCK_IO_ERROR") && !retry_disk_at_) {
      retry_disk_at_ = Clock::now() + std::chrono::seconds(1);
      if (std::exchange(next_disk_warning_, Clock::now() + std::chrono::minutes(1)) < Clock::now())
        spdlog::warn("machine {} cannot use its disk; if {} is full, its guest waits for room", id_,
                     host_.machines.string());
    }
    if (retry_disk_at_ && !held_ && Clock::now() > *retry_disk_at_) {
      retry_disk_at_.reset();
      qmp_->send("cont", nlohmann::json::object());
    }
    return std::nullopt;
  } catch (const Error&) {
    process_.kill();
    return "its VMM ended" + last_words();
  }
}

std::string QemuMachine::console() {
  try {
    const nlohmann::json text = qmp_->execute("ringbuf-read", {{"device", "console"}, {"size", kKeptConsoleBytes}});
    if (text.is_string()) console_ += text.get<std::string>();
    if (console_.size() > kKeptConsoleBytes) console_.erase(0, console_.size() - kKeptConsoleBytes);
  } catch (const Error& error) {
    spdlog::debug("the console ends early: {}", error.what());
  }
  return console_;
}

}  // namespace tercet::sandbox
