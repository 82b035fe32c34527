#include "guest/drives.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <linux/blkpg.h>
#include <linux/openat2.h>

#include <algorithm>

#include "common/fd.h"
#include "guest/accounts.h"
#include "guest/entries.h"
#include "guest/files.h"
#include "guest/refusal.h"
#include "protocol/codec.h"

namespace tercet::sandbox::agent {
namespace {

// The list lies between the partition table and the first partition: its version, its size, and then the drives.
constexpr std::uint64_t kDriveListOffset = 4096;
constexpr std::uint32_t kDriveListVersion = 1;
constexpr std::size_t kMostListedDrives = 64;  // which fit there, with the longest paths
constexpr std::size_t kMostDriveListBytes = (std::size_t{1} << 20) - 2 * kDriveListOffset;
constexpr int kFirstDrivePartition = 4;

std::vector<wire::Drive> read_drive_list(const Fd& disk) {
  std::string bytes(8, '\0');
  read_at(disk.get(), bytes, kDriveListOffset);
  const auto [version, size] = wire::decode<std::pair<std::uint32_t, std::uint32_t>>(bytes);
  if (version == 0) return {};
  if (version != kDriveListVersion || size > kMostDriveListBytes)
    throw Error(Fault::corrupt, "the disk's list of drives is damaged, or has an unknown version");
  bytes.resize(size);
  read_at(disk.get(), bytes, kDriveListOffset + 8);
  return wire::decode<std::vector<wire::Drive>>(bytes);
}

// Where a drive's file systems are put together. They stay mounted only through what is bound elsewhere.
class DriveStage {
 public:
  DriveStage() { mount_part("", "tmpfs", "tmpfs", 0, "mode=700"); }
  DriveStage(const DriveStage&) = delete;
  DriveStage& operator=(const DriveStage&) = delete;
  ~DriveStage() {
    umount2(kFolder, MNT_DETACH);
    rmdir(kFolder);
  }

  static std::string mount_part(const char* name, const char* kind, const std::string& source, unsigned long flags,
                                const std::string& options = "") {
    const std::string target = join_path(kFolder, name);
    make_folders(target, {});
    if (mount(source.c_str(), target.c_str(), kind, flags, options.c_str()) < 0) refuse_errno("mount", source);
    return target;
  }

 private:
  static constexpr const char* kFolder = "/run/tercet-drive";
};

std::string add_partition(const Fd& disk, int number, const wire::DiskRange& range) {
  blkpg_partition partition{
      .start = static_cast<long long>(range.start), .length = static_cast<long long>(range.length), .pno = number};
  blkpg_ioctl_arg change{.op = BLKPG_ADD_PARTITION, .datalen = sizeof partition, .data = &partition};
  const std::string device = "/dev/vda" + std::to_string(number);
  if (ioctl(disk.get(), BLKPG, &change) < 0) refuse_errno("add the partition", device);
  return device;
}

// Returns the folder that holds the drive's files.
std::string assemble_drive(const Fd& disk, const wire::Drive& drive, int partition) {
  std::string image;
  if (drive.image.length > 0)
    image = DriveStage::mount_part("image", "erofs", add_partition(disk, partition, drive.image), MS_RDONLY);
  if (drive.writable.length == 0) return image;
  const std::string writable = DriveStage::mount_part(
      "disk", "ext4", add_partition(disk, partition + 1, drive.writable), MS_NOATIME, "noinit_itable");
  make_folders(writable + "/files", {});  // so that a new drive is empty, without lost+found
  if (image.empty()) return writable + "/files";
  make_folders(writable + "/work", {});
  return DriveStage::mount_part("both", "overlay", "overlay", MS_NOATIME,
                                "lowerdir=" + image + ",upperdir=" + writable + "/files,workdir=" + writable +
                                    "/work,index=on,redirect_dir=on,xino=auto");
}

void mount_drive(const Fd& disk, const wire::Drive& drive, std::size_t index) {
  const DriveStage stage;
  const Fd root = open_file(assemble_drive(disk, drive, kFirstDrivePartition + 2 * static_cast<int>(index)), O_PATH);
  // An image's absolute links mean its own root.
  const open_how how{.flags = O_PATH | O_DIRECTORY | O_CLOEXEC, .resolve = RESOLVE_IN_ROOT};
  const Fd shown(static_cast<int>(syscall(SYS_openat2, root.get(), ("/" + drive.sub_path).c_str(), &how, sizeof how)));
  if (!shown) refuse_errno("find the image's folder", drive.sub_path);
  make_folders(drive.path, {});
  if (mount(("/proc/self/fd/" + std::to_string(shown.get())).c_str(), drive.path.c_str(), nullptr, MS_BIND, nullptr) <
      0)
    refuse_errno("mount a drive on", drive.path);
}

}  // namespace

void serve_blocking(int socket, const wire::AttachDrives& request) {
  const Fd disk = open_file("/dev/vda", O_RDWR);
  const User owner = Accounts::read().find(request.owner);
  std::vector<wire::Drive> listed = read_drive_list(disk);
  if (listed.size() + request.drives.size() > kMostListedDrives)
    throw wire::Refusal(wire::Problem::invalid, "a sandbox has at most 64 drives, with those of its snapshot");
  for (const wire::Drive& drive : request.drives) {
    if (std::ranges::count(listed, drive.path, &wire::Drive::path) > 0)
      throw wire::Refusal(wire::Problem::invalid, "the snapshot has a drive at '" + drive.path + "' already");
    struct stat hidden{};
    const bool is_for_all = stat(drive.path.c_str(), &hidden) == 0 && (hidden.st_mode & S_ISVTX) != 0;  // such as /tmp
    mount_drive(disk, drive, listed.size());
    if (drive.writable.length > 0 && is_for_all && chmod(drive.path.c_str(), hidden.st_mode) < 0)
      refuse_errno("open to all users", drive.path);
    if (drive.writable.length > 0 && chown(drive.path.c_str(), owner.uid, owner.gid) < 0)
      refuse_errno("give the user", drive.path);
    listed.push_back(drive);
  }
  // The cache will do: a guest syncs before it loses its memory.
  write_at(disk.get(), wire::encode(kDriveListVersion, wire::encode(listed)), kDriveListOffset);
  send_reply(socket, wire::Done{});
}

void mount_listed_drives() {
  const Fd disk = open_file("/dev/vda", O_RDONLY);
  const std::vector<wire::Drive> listed = read_drive_list(disk);
  for (std::size_t index = 0; index < listed.size(); ++index)
    try_or_report([&] { mount_drive(disk, listed[index], index); });
}

}  // namespace tercet::sandbox::agent
