#include "vm/firecracker/mounts.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <linux/mount.h>

#include <future>

#include "common/error.h"

namespace tercet::sandbox {

Fd detached_mount(const char* type, std::initializer_list<std::pair<const char*, std::string>> options) {
  const std::string step = std::string("mount a file system of the type ") + type;
  const auto require = [&](long result) { return static_cast<int>(checked(result, step.c_str())); };
  const Fd context(require(syscall(SYS_fsopen, type, FSOPEN_CLOEXEC)));
  for (const auto& [name, value] : options)
    require(syscall(SYS_fsconfig, context.get(), value.empty() ? FSCONFIG_SET_FLAG : FSCONFIG_SET_STRING, name,
                    value.empty() ? nullptr : value.c_str(), 0));
  require(syscall(SYS_fsconfig, context.get(), FSCONFIG_CMD_CREATE, nullptr, nullptr, 0));
  return Fd(require(syscall(SYS_fsmount, context.get(), FSMOUNT_CLOEXEC, MOUNT_ATTR_NOSUID | MOUNT_ATTR_NOATIME)));
}

void attach_mount(const Fd& mount, int process, const std::string& path) {
  std::async(std::launch::async, [&] {
    checked(unshare(CLONE_FS), "give a thread a root of its own");
    checked(setns(process, CLONE_NEWNS), "enter a jail");
    checked(syscall(SYS_move_mount, mount.get(), "", AT_FDCWD, path.c_str(), MOVE_MOUNT_F_EMPTY_PATH),
            "mount a file in a jail");
  }).get();
}

}  // namespace tercet::sandbox
