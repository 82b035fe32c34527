#include "vm/firecracker/jail.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <bit>

#include "os/descriptor_passing.h"
#include "os/environment.h"
#include "os/tether.h"
#include "os/unix_socket.h"
#include "vm/firecracker/mounts.h"

namespace tercet::sandbox {
namespace {

constexpr const char* kKeeperFile = "keeper1";  // the digit is the version of keeper.h and of what is kept
constexpr std::size_t kMostOutputBytes = 65536;

std::optional<Process> keeper_of(const std::filesystem::path& folder) {
  if (!std::filesystem::exists(folder / kKeeperFile)) return std::nullopt;
  std::optional<Process> keeper = Process::adopt(read_file(folder / kKeeperFile));
  if (!keeper || belongs_to(*keeper, folder)) return keeper;
  keeper->release();
  return std::nullopt;
}

Fd copy_of(int descriptor) { return Fd(checked(fcntl(descriptor, F_DUPFD_CLOEXEC, 0), "copy a descriptor")); }

mode_t file_type(const Fd& file) {
  struct stat status{};
  return file && fstat(file.get(), &status) == 0 ? status.st_mode & S_IFMT : 0;
}

}  // namespace

Jail::Jail(const JailPrograms& programs, const MachineFolder& folder, int network_namespace, uid_t account,
           std::uint64_t room)
    : root_(detached_mount("tmpfs",
                           {{"mode", "700"},
                            {"nr_inodes", "64"},
                            {"size", std::to_string(room + std::filesystem::file_size(programs.firecracker))}})) {
  const std::string id = folder.path().filename();
  const std::filesystem::path place = folder.path() / programs.firecracker.filename() / id / "root";
  make_folder(place);
  checked(mkfifo((folder / kOutputPipe).c_str(), 0600), "create a pipe for the console");
  output_ = open_file(folder / kOutputPipe, O_RDWR | O_NONBLOCK);
  auto [ours, theirs] = packet_sockets();
  to_keeper_ = std::move(ours);

  const Fd nothing = open_file("/dev/null", O_RDONLY);
  const Fd output = open_file(folder / kOutputPipe, O_RDWR | O_NONBLOCK);
  const Fd tether = open_tether(folder.path().parent_path().parent_path());
  const std::string user = std::to_string(account);
  keeper_ = spawn({.program = "/proc/self/fd/" + std::to_string(kKeeperProgram),
                   .arguments = {"tercet-keeper", place, programs.jailer, "--id", id, "--exec-file",
                                 programs.firecracker, "--uid", user, "--gid", user, "--chroot-base-dir", folder.path(),
                                 "--", "--api-sock", "/api", "--level", "Error"},
                   .environment = {"PATH=" + environment_value("PATH")},
                   .descriptors = {nothing.get(), output.get(), output.get(), programs.keeper.get(), theirs.get(),
                                   root_.get(), tether ? tether.get() : nothing.get()},
                   .folder = folder.path(),
                   .network_namespace = network_namespace,
                   .limits = {{RLIMIT_CORE, 0}, {RLIMIT_NPROC, 128}},
                   .detached = true});
  theirs.reset();

  std::array<char, sizeof(pid_t)> reply{};
  if (receive_some(to_keeper_.get(), reply, kNoDeadline) != reply.size())
    throw Error(Fault::unavailable, "Firecracker's keeper has ended: " + read_output());
  const auto pid = std::bit_cast<pid_t>(reply);
  started_ = Process(pid, Fd(static_cast<int>(checked(syscall(SYS_pidfd_open, pid, 0), "watch the jailer"))));
  vmm_ = copy_of(started_.handle());
  tie_tether(tether, pid);
  write_all(open_file(folder / kKeeperFile, O_WRONLY | O_CREAT).get(), keeper_.identity());
}

Jail::Jail(const MachineFolder& folder, const Process& vmm)
    : vmm_(copy_of(vmm.handle())), output_(open_file(folder / kOutputPipe, O_RDWR | O_NONBLOCK)) {
  std::optional<Process> keeper = keeper_of(folder.path());
  if (!keeper) throw Error(Fault::not_found, "its keeper has ended");
  keeper_ = std::move(*keeper);
  root_ = kept(kKeptJail);
}

void Jail::outlive_server() const {
  if (to_keeper_) keep(-1, kOutliveServer);  // an adopted one does already
}

void Jail::keep(int descriptor, int number) const {
  if (!send_parcel(to_keeper_.get(), {static_cast<unsigned char>(number), descriptor}))
    throw Error(Fault::unavailable, "Firecracker or its keeper has ended");
}

Fd Jail::kept(int number) const {
  Fd copy(static_cast<int>(syscall(SYS_pidfd_getfd, keeper_.handle(), number, 0)));
  if (!copy && errno != EBADF) throw_errno("take a descriptor from Firecracker's keeper");
  return copy;
}

void Jail::put(const char* name, std::string_view contents) const {
  const Fd file(checked(openat(root_.get(), name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0), "put a file in a jail"));
  checked(fchmod(file.get(), 0444), "open a file to the VMM");
  write_all(file.get(), contents);
}

void Jail::remove(const char* name) const { unlinkat(root_.get(), name, 0); }

std::string Jail::take(const char* name, std::uint64_t most_bytes) const {
  const Fd pin(openat(root_.get(), name, O_PATH | O_NOFOLLOW | O_CLOEXEC));
  remove(name);
  if (file_type(pin) != S_IFREG || file_size(pin.get()) > most_bytes)
    throw Error(Fault::unavailable, std::string("Firecracker has left no usable file called ") + name);
  std::string contents(std::min(file_size(pin.get()), most_bytes), '\0');
  read_at(open_file("/proc/self/fd/" + std::to_string(pin.get()), O_RDONLY | O_NONBLOCK).get(), contents, 0);
  return contents;
}

std::filesystem::path Jail::socket_path(const char* name, Fd& pin) const {
  pin.reset(openat(root_.get(), name, O_PATH | O_NOFOLLOW | O_CLOEXEC));
  if (file_type(pin) != S_IFSOCK)
    throw Error(Fault::unavailable, std::string("Firecracker has no socket called ") + name);
  return "/proc/self/fd/" + std::to_string(pin.get());
}

void Jail::serve(const char* name, const ServedFile& file, KeeperFd number) const {
  keep(file.connection().device.get(), number);
  keep(file.connection().journal.get(), number + 1);
  put(name, "");
  attach_mount(file.mount(), vmm_.get(), std::string("/") + name);
}

std::string Jail::read_output() const {
  std::array<char, kMostOutputBytes> block;
  const ssize_t count = read(output_.get(), block.data(), block.size());
  return {block.data(), static_cast<std::size_t>(std::max<ssize_t>(count, 0))};
}

void end_keeper_of(const std::filesystem::path& folder) {
  if (std::optional<Process> keeper = keeper_of(folder)) keeper->kill();
}

}  // namespace tercet::sandbox
