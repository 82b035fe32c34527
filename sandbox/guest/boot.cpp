#include "guest/boot.h"

#include <fcntl.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <filesystem>
#include <thread>

#include "guest/drives.h"
#include "guest/entries.h"
#include "guest/host_port.h"
#include "guest/launch.h"
#include "guest/modules.h"
#include "guest/partitions.h"
#include "guest/refusal.h"

namespace tercet::sandbox::agent {
namespace {

constexpr unsigned long kPlainFiles = MS_NOSUID | MS_NODEV;

void mount_at(const std::string& target, const char* kind, const std::string& source, unsigned long flags = 0,
              const char* options = nullptr) {
  make_folders(target, {});
  if (mount(source.c_str(), target.c_str(), kind, flags, options) < 0) refuse_errno("mount " + source + " on", target);
}

void write_text(const std::string& path, std::string_view text) {
  write_all(open_file(path, O_WRONLY | O_CREAT | O_TRUNC, 0644).get(), text);
}

// The kernel finds some devices only after their module has loaded.
template <class Test>
void await_device(const char* what, Test present) {
  const Deadline deadline = Clock::now() + std::chrono::seconds(30);
  while (!present()) {
    if (Clock::now() > deadline) throw Error(Fault::internal, std::string("the machine has no ") + what);
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
}

// Before the image is the root, where a full disk might leave no place to mount the modules.
void load_vsock_driver() {
  mount_modules();
  load_module_on_demand("vmw_vsock_virtio_transport");  // it may be built in
  checked(umount(modules_folder().c_str()), "unmount the modules");
}

// Returns the writable disk, which no path leads to afterwards.
Fd switch_to_image() {
  mount_at("/image", "erofs", "/dev/vda2", MS_RDONLY);
  // The disk's unwritten blocks read as zeros already, and writing them would fill snapshots.
  mount_at("/disk", "ext4", "/dev/vda3", MS_NOATIME, "noinit_itable");
  make_folders("/disk/upper", {});
  make_folders("/disk/work", {});
  mount_at("/merged", "overlay", "overlay", MS_NOATIME,
           "lowerdir=/image,upperdir=/disk/upper,workdir=/disk/work,index=on,redirect_dir=on,xino=auto");
  Fd disk = open_file("/disk", O_PATH | O_DIRECTORY);

  // Moving it over the initramfs, which a chroot alone would not do, lets containers pivot and users make namespaces.
  checked(chdir("/merged"), "enter the new root");
  checked(mount(".", "/", nullptr, MS_MOVE, nullptr), "move the new root");
  if (chroot(".") != 0 || chdir("/") != 0) throw_errno("switch to the new root");
  return disk;
}

void mount_system_folders() {
  mount_at("/proc", "proc", "proc", kPlainFiles | MS_NOEXEC);
  mount_at("/sys", "sysfs", "sysfs", kPlainFiles | MS_NOEXEC);
  mount_at("/sys/fs/cgroup", "cgroup2", "cgroup2", kPlainFiles | MS_NOEXEC, "nsdelegate");
  mount_at("/dev", "devtmpfs", "devtmpfs", MS_NOSUID);
  mount_at("/dev/pts", "devpts", "devpts", MS_NOSUID | MS_NOEXEC, "gid=5,mode=620,ptmxmode=666");
  mount_at("/dev/shm", "tmpfs", "tmpfs", kPlainFiles);
  mount_at("/dev/mqueue", "mqueue", "mqueue", kPlainFiles | MS_NOEXEC);
  for (const auto& [link, target] : {std::pair{"/dev/fd", "/proc/self/fd"},
                                     {"/dev/stdin", "/proc/self/fd/0"},
                                     {"/dev/stdout", "/proc/self/fd/1"},
                                     {"/dev/stderr", "/proc/self/fd/2"}})
    checked(symlink(target, link), "link the standard streams");
}

using Folders = std::vector<std::pair<std::string, struct stat>>;

Folders folders_in_run() {
  Folders folders;
  for (std::vector<std::string> pending{"/run"}; !pending.empty();) {
    const std::string parent = std::move(pending.back());
    pending.pop_back();
    for (const FolderItem& item : read_folder(parent)) {
      struct stat status{};
      const std::string path = join_path(parent, item.name);
      if (!item.is_folder || stat(path.c_str(), &status) < 0) continue;
      folders.emplace_back(path, status);
      pending.push_back(path);
    }
  }
  return folders;
}

void remake_folders(const std::string& root, const Folders& folders) {
  for (const auto& [name, status] : folders) {
    const std::string path = root + name;
    make_folders(path, {});
    if (chown(path.c_str(), status.st_uid, status.st_gid) == 0) chmod(path.c_str(), status.st_mode & 07777);
  }
}

// Images prepare folders in /run for their services, such as /run/postgresql. Those stay, with their owners.
void mount_run() {
  const Folders folders = folders_in_run();
  mount_at("/run", "tmpfs", "tmpfs", kPlainFiles, "mode=755");
  remake_folders("", folders);
}

// Containers keep their layers in overlayfs, whose writable part cannot itself be on overlayfs.
void mount_container_storage(const Fd& disk) {
  if (!is_folder("/var/lib")) return;
  for (const char* name : {"docker", "containerd", "containers"}) {
    const std::string target = join_path("/var/lib", name);
    const std::string source = "/proc/self/fd/" + std::to_string(disk.get()) + "/" + name;
    if (!read_folder(target).empty()) continue;
    make_folders(source, {});
    mount_at(target, nullptr, source, MS_BIND);
  }
}

void offer_modules() {
  mount_modules();
  write_text("/proc/sys/kernel/modprobe", "/proc/1/exe");
  create_module_devices();
}

// With the balloon's driver, the kernel tells the host which memory is free.
void report_free_memory() {
  if (!load_module_on_demand("virtio_balloon") && !is_folder("/sys/bus/virtio/drivers/virtio_balloon"))
    report_on_console("this kernel lacks virtio_balloon, so the host keeps the memory that is freed here");
}

void keep_path_in_login_shells() {
  const char* script = "/etc/profile.d/00-tercet-path.sh";
  if (!is_folder("/etc/profile.d") || access(script, F_OK) == 0) return;
  const std::string saved = kSavedPathVariable;
  write_text(script, "# /etc/profile has replaced the PATH of the image or the command.\nPATH=${" + saved +
                         ":-$PATH}\nunset " + saved + "\n");
}

void tune_kernel() {
  const rlimit files{65536, 1 << 20};
  checked(setrlimit(RLIMIT_NOFILE, &files), "raise the limit of open files");
  write_text("/proc/sys/fs/inotify/max_user_instances", "1024");
  write_text("/proc/sys/fs/inotify/max_user_watches", "262144");
  // Nobody gets memory while the kernel lists thousands of processes before each one that it kills.
  write_text("/proc/sys/vm/oom_dump_tasks", "0");
  write_text("/proc/sys/net/ipv4/ping_group_range", "0 2147483647");
  write_text("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0");
  // The network has no IPv6, and looking for a router would keep waking the guest.
  const char* ipv6_switch = "/proc/sys/net/ipv6/conf/eth0/disable_ipv6";
  if (access(ipv6_switch, F_OK) == 0) write_text(ipv6_switch, "1");
}

Fd open_serial_port() {
  Fd port;
  await_device("virtio-serial port", [&] {
    for (const FolderItem& item : read_folder("/sys/class/virtio-ports"))
      if (!port && item.name.ends_with("p1"))
        port.reset(open(join_path("/dev", item.name).c_str(), O_RDWR | O_NONBLOCK | O_CLOEXEC));
    return static_cast<bool>(port);
  });
  return port;
}

}  // namespace

void keep_run_folders() {
  constexpr unsigned kCloneTree = 1;  // OPEN_TREE_CLONE, which older C libraries lack
  const Fd bare_root(
      static_cast<int>(checked(syscall(SYS_open_tree, AT_FDCWD, "/", kCloneTree | O_CLOEXEC), "look under /run")));
  remake_folders("/proc/self/fd/" + std::to_string(bare_root.get()), folders_in_run());
}

bool remove_bare_lib() {
  if (std::filesystem::is_symlink("/lib") || read_folder("/lib").size() != 1 ||
      read_folder("/lib/modules").size() != 1 || umount2(modules_folder().c_str(), MNT_DETACH) < 0)
    return false;
  for (std::filesystem::path folder = modules_folder(); folder != "/"; folder = folder.parent_path())
    rmdir(folder.c_str());
  return true;
}

void mount_modules() { mount_at(modules_folder(), "erofs", "/dev/vda1", MS_RDONLY); }

Fd boot() {
  umask(022);
  mount_at("/dev", "devtmpfs", "devtmpfs");
  load_boot_modules();
  await_device("/dev/vda3", [] { return access("/dev/vda3", F_OK) == 0; });
  correct_partitions("/dev/vda");
  if (host_uses_vsock()) load_vsock_driver();
  const Fd disk = switch_to_image();
  mount_system_folders();
  mount_run();
  try_or_report([] { make_folders("/etc", {}); });
  if (mkdir("/tmp", 0777) == 0) chmod("/tmp", 01777);
  try_or_report(offer_modules);
  try_or_report(report_free_memory);
  try_or_report([&] { mount_container_storage(disk); });
  try_or_report(keep_path_in_login_shells);
  try_or_report(mount_listed_drives);
  try_or_report(tune_kernel);
  return host_uses_vsock() ? listen_for_host() : open_serial_port();
}

}  // namespace tercet::sandbox::agent
