#include "image/guest_system.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>
#include <set>

#include "common/error.h"
#include "common/sha256.h"
#include "image/archive.h"
#include "image/kernel.h"
#include "image/text.h"
#include "image/workspace.h"

namespace tercet::sandbox {
namespace fs = std::filesystem;
namespace {

constexpr std::array kBootModules{"virtio_mmio", "virtio_blk", "virtio_console", "virtio_net",
                                  "erofs",       "ext4",       "overlay"};
// Most of a general-purpose kernel's bulk, and all for hardware that a microVM cannot have.
constexpr std::array kHardwareModules{
    "kernel/sound",         "kernel/drivers/gpu",          "kernel/drivers/iio",          "kernel/drivers/infiniband",
    "kernel/drivers/media", "kernel/drivers/net/ethernet", "kernel/drivers/net/wireless", "kernel/drivers/staging"};
constexpr std::uint64_t kMaxModulesDiskBytes = std::uint64_t{1023} << 20;
constexpr std::size_t kKeptInitramfsFiles = 8;  // servers of several versions may share a cache

void copy_decompressed(const fs::path& from, const fs::path& to) {
  fs::create_directories(to.parent_path());
  Decompressor source(from);
  const Fd file = open_file(to, O_WRONLY | O_CREAT | O_TRUNC);
  checked(fchmod(file.get(), 0644), "set a file's mode");
  for (std::string_view block = source.next(); !block.empty(); block = source.next()) write_all(file.get(), block);
}

// The guest's agent loads modules itself, and has no decompressor.
void stage_modules(const Kernel& kernel, const fs::path& into) {
  for (auto entry = fs::recursive_directory_iterator(kernel.modules); entry != fs::end(entry); ++entry) {
    const fs::path name = entry->path().lexically_relative(kernel.modules);
    if (std::ranges::find(kHardwareModules, name) != kHardwareModules.end()) entry.disable_recursion_pending();
    if (!entry->is_regular_file()) continue;
    if (name.stem().extension() == ".ko")
      copy_decompressed(*entry, into / name.parent_path() / name.stem());
    else if (name.extension() == ".ko" || name.string().starts_with("modules."))
      copy_decompressed(*entry, into / name);
  }
}

// Numbers them in an order in which they can be loaded. Built-in ones are left out.
void copy_boot_modules(const fs::path& root, const std::string& release, const fs::path& into) {
  fs::create_directories(into);
  std::set<fs::path> copied;
  for (const char* name : kBootModules) {
    const ToolResult plan = try_tool({.arguments = {"modprobe", "--dirname", root, "--set-version", release, "--config",
                                                    "/dev/null", "--show-depends", name}});
    if (plan.status != 0)
      throw Error(Fault::invalid, std::string("guests need ") + name + ", which kernel " + release +
                                      " has neither built in nor as a module");
    constexpr std::string_view kLoad = "insmod ";
    for (const std::string& step : split_on(plan.output, '\n')) {
      if (!step.starts_with(kLoad)) continue;
      const fs::path module = step.substr(kLoad.size(), step.rfind(".ko") + 3 - kLoad.size());
      const std::string number = (copied.size() < 10 ? "0" : "") + std::to_string(copied.size());
      if (copied.insert(module).second) fs::copy_file(module, into / (number + "-" + module.filename().string()));
    }
  }
}

void build_kernel_folder(const Kernel& kernel, const fs::path& scratch, const fs::path& into) {
  const fs::path root = scratch / "staged";
  const fs::path modules = root / "lib/modules" / kernel.release;
  stage_modules(kernel, modules);
  fs::create_directory_symlink(".", root / "usr");  // some builds of kmod look in /usr/lib
  run_tool({.arguments = {"depmod", "--basedir", root, kernel.release}});
  copy_boot_modules(root, kernel.release, into / "boot");
  run_tool({.arguments = {"mkfs.erofs", "--all-root", "-T0", into / "modules.erofs", modules}});
  if (fs::file_size(into / "modules.erofs") > kMaxModulesDiskBytes)
    throw Error(Fault::invalid, "the modules in " + kernel.modules.string() +
                                    " exceed 1023 MiB; install them with INSTALL_MOD_STRIP=1");
  fs::copy_file(kernel.image, into / "vmlinuz");
  for (const char* name : {"vmlinuz", "modules.erofs"})
    checked(chmod((into / name).c_str(), 0644), "set a file's mode");
}

void write_initramfs(const fs::path& path, std::string_view agent, const fs::path& boot_modules) {
  ArchiveWriter cpio(path, ArchiveWriter::Format::cpio);
  cpio.add("init", S_IFREG | 0755, agent);
  cpio.add("dev", S_IFDIR | 0755);
  cpio.add("dev/console", S_IFCHR | 0600, {}, makedev(5, 1));
  cpio.add("modules", S_IFDIR | 0755);
  for (const fs::path& module : std::set<fs::path>(fs::directory_iterator(boot_modules), {}))
    cpio.add("modules/" + module.filename().string(), S_IFREG | 0644, read_file(module));
  cpio.finish();
}

void remove_least_used(const fs::path& folder) {
  std::multimap<fs::file_time_type, fs::path> by_use;
  for (const auto& file : fs::directory_iterator(folder)) by_use.emplace(file.last_write_time(), file);
  for (; by_use.size() > kKeptInitramfsFiles; by_use.erase(by_use.begin())) fs::remove(by_use.begin()->second);
}

bool mark_used(const fs::path& file) { return utimensat(AT_FDCWD, file.c_str(), nullptr, 0) == 0 || fs::exists(file); }

}  // namespace

GuestSystem prepare_guest_system(const fs::path& cache, std::string_view agent, const Progress& progress) try {
  const char* setting = secure_getenv("TERCET_GUEST_KERNEL");
  const fs::path own_kernel = setting != nullptr ? setting : "";
  if (!own_kernel.empty() && !fs::is_regular_file(own_kernel))
    throw Error(Fault::invalid, "TERCET_GUEST_KERNEL names " + in_quotes(own_kernel.string()) + ", which is no file");
  const fs::path folder = fs::absolute(cache) / "kernels-v1" /
                          (own_kernel.empty() ? "distribution" : sha256_hex(file_stamp(own_kernel)).substr(0, 16));
  GuestSystem system{.kernel = folder / "vmlinuz",
                     .initramfs = folder / "initramfs" / (sha256_hex(agent).substr(0, 32) + ".cpio"),
                     .modules_disk = folder / "modules.erofs"};
  if (mark_used(system.initramfs)) return system;

  const Workspace work(cache, "the guests' kernel", progress);
  if (!fs::exists(folder)) {
    require_program("depmod", "kmod");
    require_program("mkfs.erofs", "erofs-utils");
    const Kernel kernel = own_kernel.empty() ? download_kernel(work.folder(), progress) : inspect_kernel(own_kernel);
    report(progress, "Preparing the modules of kernel " + kernel.release);
    build_kernel_folder(kernel, work.folder(), work.folder() / "kernel");
    publish(work.folder() / "kernel", folder);
  }
  if (!fs::exists(system.initramfs)) {
    write_initramfs(work.folder() / "initramfs", agent, folder / "boot");
    publish(work.folder() / "initramfs", system.initramfs);
    remove_least_used(system.initramfs.parent_path());
  }
  return system;
} catch (const fs::filesystem_error& error) {
  throw as_error(error);
}

GuestSystem with_elf_kernel(GuestSystem system) try {
  const fs::path folder = system.kernel.parent_path();
  const fs::path packed = std::exchange(system.kernel, folder / "vmlinux");
  if (fs::exists(system.kernel)) return system;
  const Workspace work(folder.parent_path().parent_path(), "the guests' kernel", {});
  if (!fs::exists(system.kernel)) {
    extract_elf_kernel(packed, work.folder() / "vmlinux");
    publish(work.folder() / "vmlinux", system.kernel);
  }
  return system;
} catch (const fs::filesystem_error& error) {
  throw as_error(error);
}

}  // namespace tercet::sandbox
