#include "vm/firecracker/firecracker_machine.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>

#include "os/unix_socket.h"

namespace tercet::sandbox {
namespace {

constexpr int kMostFirecrackerCpus = 32;
constexpr std::uint64_t kMostSavedStateBytes = 16 * kMiB;
constexpr std::size_t kKeptOutputBytes = 32768;
constexpr std::chrono::seconds kJailerLimit{60};
// While this file exists, Firecracker counts changes from the snapshot that was last committed.
constexpr const char* kSettledFile = "settled";
// Firecracker cannot be powered off, so a kernel that shuts down says one of these and halts.
constexpr std::array kHaltMessages{"reboot: System halted", "reboot: Power down", "reboot: Power off not available"};

// Before 1.15, differences are wrong when memory goes on above the hole under 4 GiB.
bool saves_differences(const MachineKind& kind, const Shape& shape) {
  return shape.memory_mib <= 3072 || release_of(kind.version) >= FirecrackerRelease(1, 15);
}

}  // namespace

FirecrackerMachine::FirecrackerMachine(FirecrackerHost& host, const Shape& shape, const GuestSystem* system,
                                       const Snapshot* disk)
    : host_(host),
      id_(to_hex(random_bytes(8))),
      kind_(host.kind),
      shape_(shape),
      folder_(host.machines / id_),
      slot_(host.network.acquire()) {
  if (shape.cpus > kMostFirecrackerCpus)
    throw Error(Fault::invalid, "Firecracker gives a guest at most " + std::to_string(kMostFirecrackerCpus) +
                                    " CPUs, not " + std::to_string(shape.cpus));
  make_folder(folder_.path());
  try {
    launch(system == nullptr
               ? 0
               : std::filesystem::file_size(system->kernel) + std::filesystem::file_size(system->initramfs));
    if (system != nullptr) boot(*system, disk);
  } catch (const Error& error) {
    end();
    throw Error(error.fault(), std::string("cannot start Firecracker: ") + error.what() + last_words());
  }
}

FirecrackerMachine::FirecrackerMachine(FirecrackerHost& host, std::string id, Occupant occupant)
    : host_(host),
      id_(std::move(id)),
      kind_(std::move(occupant.kind)),
      folder_(host.machines / id_),
      process_(std::move(occupant.process)) {}

void FirecrackerMachine::launch(std::uint64_t room) {
  const uid_t account = kFirstVmmAccount + slot_->number();
  slot_->lend_tap(account);
  jail_ = std::make_unique<Jail>(host_.programs, folder_, slot_->plug().network_namespace, account,
                                 room + kMostSavedStateBytes);
  process_ = jail_->take_vmm();
  folder_.record(process_, slot_->number(), kind_);
  open_file(folder_ / kSettledFile, O_WRONLY | O_CREAT);
  for (const Deadline deadline = Clock::now() + kJailerLimit; !api().listens();) {
    if (process_.wait(Clock::now() + std::chrono::milliseconds(1))) throw Error(Fault::unavailable, "it has ended");
    if (Clock::now() > deadline) throw Error(Fault::unavailable, "it did not open its socket in time");
  }
  changes_ = std::make_unique<ChangesFile>(shape_.memory_mib * kMiB);
  jail_->serve(jailed::kChanges, changes_->file(), kKeptChanges);
}

void FirecrackerMachine::boot(const GuestSystem& system, const Snapshot* disk) {
  if (disk != nullptr) open_disk(*disk);
  jail_->put(jailed::kKernel, read_file(system.kernel));
  jail_->put(jailed::kInitramfs, read_file(system.initramfs));
  api().boot(shape_, disk != nullptr);
  jail_->remove(jailed::kKernel);
  jail_->remove(jailed::kInitramfs);
  now_running();
}

void FirecrackerMachine::open_disk(const Snapshot& snapshot, std::optional<ServedFile::Connection> adopted) {
  const bool is_new = !adopted;
  disk_ = std::make_unique<Disk>(folder_.path(), snapshot.disk_bytes, snapshot.disk);
  disk_file_ = std::make_unique<ServedFile>(ServedFile::Contents{.size = kLargestGuestDisk,
                                                                 .writable_size = disk_->size(),
                                                                 .read = std::bind_front(&Disk::read, disk_.get()),
                                                                 .write = std::bind_front(&Disk::write, disk_.get()),
                                                                 .patient = true},
                                            std::move(adopted));
  if (is_new) jail_->serve(jailed::kDisk, *disk_file_, kKeptDisk);
}

bool FirecrackerMachine::take_over(int network_slot, const Snapshot& head) try {
  shape_ = head.shape;
  memory_ = head.memory;
  jail_ = std::make_unique<Jail>(folder_, process_);
  if (Fd origin = jail_->kept(kKeptOrigin))
    origin_ = host_.origins.adopt(std::move(origin), jail_->kept_connection(kKeptMemory));
  open_disk(head, jail_->kept_connection(kKeptDisk));
  changes_ = std::make_unique<ChangesFile>(shape_.memory_mib * kMiB, jail_->kept_connection(kKeptChanges));
  slot_ = host_.network.adopt(network_slot, process_.pid());

  lost_track_ = !std::filesystem::exists(folder_ / kSettledFile);
  try {
    guest_ = api().paused() ? Guest::paused : Guest::running;
  } catch (const Error&) {
    if (!disk_obstacle()) throw;
    guest_ = Guest::paused;  // perhaps, by a request that it has yet to take
  }
  release();
  return true;
} catch (const Error& error) {
  if (process_.wait(Clock::now() + std::chrono::seconds(1))) return false;
  if (error.fault() == (jail_ ? Fault::corrupt : Fault::not_found)) {
    spdlog::warn("machine {} is lost: {}", id_, error.what());
    return false;
  }
  throw Error(Fault::unavailable, "cannot take over the Firecracker with process id " + std::to_string(process_.pid()) +
                                      ": " + error.what() + ". Ending it takes its sandbox back to its last snapshot");
}

FirecrackerApi FirecrackerMachine::api() const {
  return {*jail_, release_of(kind_.version), [this] { return disk_obstacle().has_value(); }};
}

std::optional<Error> FirecrackerMachine::disk_obstacle() const {
  return disk_file_ ? disk_file_->obstacle() : std::nullopt;
}

Fd FirecrackerMachine::connect_agent() {
  auto [ours, theirs] = packet_sockets();
  dialer_.reset();
  dialer_ = std::make_unique<VsockDialer>(std::move(ours), process_.handle(), [&jail = *jail_] {
    Fd pin;
    return connect_to(jail.socket_path(jailed::kVsock, pin));
  });
  if (guest_ != Guest::absent) dialer_->dial();
  return std::move(theirs);
}

void FirecrackerMachine::now_running() {
  if (std::exchange(guest_, Guest::running) != Guest::paused && dialer_) dialer_->dial();
  release_owed_ = false;
}

void FirecrackerMachine::restore(const Snapshot& snapshot) {
  if (const std::string differences = snapshot.kind.differences_from(kind_); !differences.empty())
    throw Error(Fault::conflict, "this server cannot restore the snapshot: " + differences);
  shape_ = snapshot.shape;
  memory_ = snapshot.memory;
  open_disk(snapshot);
  origin_ = host_.origins.open(snapshot);
  jail_->keep(origin_->description.get(), kKeptOrigin);
  jail_->serve(jailed::kMemory, origin_->file, kKeptMemory);

  std::string devices(snapshot.devices.extents().back().end(), '\0');
  snapshot.devices.read(devices, 0);
  jail_->put(jailed::kDevices, devices);
  try {
    api().load_snapshot();
  } catch (const Error& error) {
    throw Error(error.fault(), "Firecracker " + kind_.version + " cannot restore what Firecracker " +
                                   snapshot.kind.version + " saved: " + error.what() + last_words());
  }
  jail_->remove(jailed::kDevices);
  now_running();
}

// Firecracker does the guest's disk requests on the thread that takes ours, so none is under way afterwards.
void FirecrackerMachine::pause() {
  if (const std::optional<Error> obstacle = disk_obstacle()) throw Error(*obstacle);
  holding_ = {};  // waits
  if (guest_ == Guest::running) guest_ = Guest::paused;
  release_owed_ = false;
  api().set_paused(true);
}

void FirecrackerMachine::hold() try {
  held_ = true;
  release_owed_ = false;
  if (guest_ != Guest::running) return;
  holding_ = std::async(std::launch::async, [asked = api()] { asked.set_paused(true); });
  guest_ = Guest::paused;
} catch (const std::exception& error) {
  spdlog::warn("machine {} cannot be held: {}", id_, error.what());
}

void FirecrackerMachine::save_memory(Snapshot& into) {
  const std::shared_ptr<Layer> draft = host_.drafts.take();
  unlink((folder_ / kSettledFile).c_str());
  memory_is_last_capture_ = false;
  guest_ = Guest::paused_saved;
  const bool whole = std::exchange(lost_track_, true) || !saves_differences(kind_, shape_);
  into.memory = changes_->collect(memory_, draft, whole, [&] { api().create_snapshot(shape_, whole); });
  const std::string devices = jail_->take(jailed::kDevices, kMostSavedStateBytes);
  if (devices.empty()) throw Error(Fault::unavailable, "Firecracker has saved no device state");
  into.devices.assign({{0, devices.size()}, draft, draft->append(devices)});
  memory_ = into.memory;
  lost_track_ = false;
}

Snapshot FirecrackerMachine::empty_snapshot() const {
  return {.kind = kind_, .shape = shape_, .disk_bytes = disk_->size()};
}

Capture FirecrackerMachine::capture(After after) {
  Capture result{.snapshot = empty_snapshot()};
  const Clock::time_point start = Clock::now();
  try {
    pause();
    save_memory(result.snapshot);
    result.snapshot.disk = disk_->freeze();
  } catch (const std::exception&) {
    if (!held_) release();
    throw;
  }
  memory_is_last_capture_ = true;
  if (after == After::run && !held_) release();
  result.stall = std::chrono::duration_cast<std::chrono::microseconds>(Clock::now() - start);
  return result;
}

Snapshot FirecrackerMachine::capture_disk() {
  pause();
  Snapshot snapshot = empty_snapshot();
  snapshot.disk = disk_->freeze();
  return snapshot;
}

void FirecrackerMachine::rebase(const Snapshot& stored) {
  disk_->rebase(stored.disk);
  if (!stored.has_memory() || !memory_is_last_capture_) return;
  memory_ = stored.memory;
  const Fd mark(open((folder_ / kSettledFile).c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600));  // only saves work
}

// After a pause without a snapshot, 1.16 delivers nothing more to the guest's vsock.
void FirecrackerMachine::spare_the_vsock() try {
  if (guest_ != Guest::paused || release_of(kind_.version) != FirecrackerRelease(1, 16)) return;
  pause();
  Snapshot unused;
  save_memory(unused);
} catch (const Error&) {
  if (guest_ == Guest::paused) throw;  // otherwise only its pages are lost, and the next snapshot is a whole one
}

void FirecrackerMachine::release() {
  held_ = false;
  if (guest_ == Guest::running) return;
  try {
    holding_ = {};
    spare_the_vsock();
    api().set_paused(false);
    now_running();
  } catch (const Error& error) {
    release_owed_ = disk_obstacle().has_value();
    if (release_owed_) return;
    read_console();
    console_ += std::string("\n") + error.what();
    end();
  }
}

// A process cannot end while a request of its own is in hand.
void FirecrackerMachine::end() noexcept {
  process_.signal(SIGKILL);
  if (disk_file_) disk_file_->lose_patience();
  process_.kill();
}

std::optional<std::string> FirecrackerMachine::ending() {
  const std::optional<Error> obstacle = disk_obstacle();
  if (release_owed_ && !obstacle) release();
  const bool ended = process_.wait(Clock::now());
  read_console();
  if (shut_down_ || (ended && (process_.status() == 0 || console_.find("Kernel panic") != std::string::npos))) {
    end();
    return "its kernel panicked or shut down";
  }
  if (ended) return "its VMM ended" + last_words();
  if (obstacle && Clock::now() > next_disk_warning_) {
    next_disk_warning_ = Clock::now() + std::chrono::minutes(1);
    spdlog::warn("machine {} cannot use its disk, and its guest waits for {}: {}", id_,
                 obstacle->fault() == Fault::no_space ? "room" : "data", obstacle->what());
  }
  return std::nullopt;
}

void FirecrackerMachine::read_console() {
  if (const std::string fresh = jail_ ? jail_->read_output() : ""; !fresh.empty()) {
    console_ += fresh;
    console_.erase(0, console_.size() - std::min(console_.size(), kKeptOutputBytes));
    shut_down_ =
        std::ranges::any_of(kHaltMessages, [&](auto text) { return console_.find(text) != std::string::npos; });
  }
}

std::string FirecrackerMachine::console() {
  read_console();
  return console_;
}

std::string FirecrackerMachine::last_words() {
  std::string text = console();
  text.erase(0, text.size() - std::min<std::size_t>(text.size(), 1000));
  text.erase(text.find_last_not_of("\r\n") + 1);
  return text.empty() ? text : " (" + text + ")";
}

}  // namespace tercet::sandbox
