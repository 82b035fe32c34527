#include "guest/modules.h"

#include <cpuid.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <cerrno>

#include "common/fd.h"
#include "guest/entries.h"
#include "guest/module_index.h"
#include "guest/refusal.h"
#include "guest/text.h"

namespace tercet::sandbox::agent {
namespace {

bool load_module_file(const std::string& path) {
  const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  return file && (syscall(SYS_finit_module, file.get(), "", 0) == 0 || errno == EEXIST);
}

std::string read_module_table(const char* name) {
  const std::string path = join_path(modules_folder(), name);
  return access(path.c_str(), R_OK) == 0 ? read_file(path) : "";
}

// The kernel's tables lack /dev/kvm, since udev loads KVM by the CPU's features.
std::string_view kvm_module() {
  unsigned a = 0;
  unsigned b = 0;
  unsigned features = 0;
  unsigned d = 0;
  if (__get_cpuid(0x80000001, &a, &b, &features, &d) != 0 && (features & (1U << 2)) != 0) return "kvm_amd";
  if (__get_cpuid(1, &a, &b, &features, &d) != 0 && (features & (1U << 5)) != 0) return "kvm_intel";
  return "";
}

}  // namespace

std::string modules_folder() {
  utsname system{};
  uname(&system);
  return join_path("/lib/modules", system.release);
}

void load_boot_modules() {
  for (const FolderItem& item : read_folder("/modules")) {
    const std::string path = join_path("/modules", item.name);
    // ENODEV: it is for a feature that this CPU lacks.
    if (!load_module_file(path) && errno != ENODEV) refuse_errno("load", path);
    unlink(path.c_str());
  }
}

bool load_module_on_demand(std::string_view name) {
  if (name == "char-major-10-232") name = kvm_module();
  const ModuleIndex index{read_module_table("modules.dep"), read_module_table("modules.alias"),
                          read_module_table("modules.softdep")};
  bool loaded = false;
  // An alias may name several modules, of which only some fit this machine.
  for (const std::string& file : index.files_for(name)) {
    std::string_view stem = std::string_view(file).substr(file.rfind('/') + 1);
    std::string state = "/sys/module/" + std::string(take_until(stem, '.')) + "/initstate";
    std::ranges::replace(state, '-', '_');
    const bool live = access(state.c_str(), F_OK) == 0 && read_file(state) == "live\n";
    if (live || load_module_file(join_path(modules_folder(), file))) loaded = true;
  }
  return loaded;
}

void create_module_devices() {
  const std::string table = read_module_table("modules.devname") + (kvm_module().empty() ? "" : "kvm kvm c10:232\n");
  for (std::string_view rest = table; !rest.empty();) {
    std::string_view line = take_line(rest);  // such as "fuse fuse c10:229"
    if (take_word(line).starts_with('#')) continue;
    const std::string path = join_path("/dev", take_word(line));
    if (!line.starts_with('c')) continue;
    line.remove_prefix(1);
    const auto major = parse_integer(take_until(line, ':'));
    const auto minor = parse_integer(line);
    if (!major || !minor) continue;
    make_folders(path.substr(0, path.rfind('/')), {});
    mknod(path.c_str(), S_IFCHR | 0600, makedev(*major, *minor));
  }
  for (const char* shared : {"/dev/fuse", "/dev/net/tun"}) chmod(shared, 0666);
}

}  // namespace tercet::sandbox::agent
