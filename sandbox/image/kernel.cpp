#include "image/kernel.h"

#include <fcntl.h>

#include <algorithm>
#include <cstdint>
#include <optional>

#include "common/error.h"
#include "image/apt.h"
#include "image/text.h"
#include "image/workspace.h"

namespace tercet::sandbox {
namespace fs = std::filesystem;
namespace {

constexpr const char* kOwnKernelAdvice = "Set TERCET_GUEST_KERNEL to a vmlinuz whose modules are beside it";

// The x86 boot protocol: a signature, and after it a pointer to the version text.
std::string kernel_release(const fs::path& image) {
  constexpr std::size_t kSetup = 0x200;
  constexpr std::size_t kSignature = 0x202;
  constexpr std::size_t kVersionPointer = 0x20e;
  const Fd file = open_file(image, O_RDONLY);
  std::string head(std::min<std::uint64_t>(file_size(file.get()), 0x10400), '\0');
  read_at(file.get(), head, 0);
  if (head.size() > kVersionPointer + 1 && head.substr(kSignature, 4) == "HdrS") {
    const auto byte = [&](std::size_t at) -> std::size_t { return static_cast<unsigned char>(head[at]); };
    const std::size_t start = kSetup + byte(kVersionPointer) + 256 * byte(kVersionPointer + 1);
    const std::size_t end = head.find(' ', start);
    if (end != std::string::npos && end > start) return head.substr(start, end - start);
  }
  throw Error(Fault::invalid, image.string() + " is not an x86 Linux kernel in the vmlinuz (bzImage) format");
}

std::optional<fs::path> find_file_starting(const fs::path& folder, std::string_view prefix) {
  for (const auto& entry : fs::recursive_directory_iterator(folder))
    if (entry.path().filename().string().starts_with(prefix) && entry.is_regular_file()) return entry.path();
  return std::nullopt;
}

// The versioned packages behind Debian's or Ubuntu's name for its current kernel.
std::vector<std::string> kernel_packages(const Apt& apt) {
  std::vector<std::string> packages;
  const auto add_parts_of = [&](const std::string& package) {
    for (const std::string& name : apt.dependencies(package))
      for (const char* kind : {"linux-image-", "linux-binary-", "linux-modules-"})
        if (name.starts_with(kind) && std::ranges::find(packages, name) == packages.end()) packages.push_back(name);
  };
  add_parts_of("linux-image-cloud-amd64");
  if (packages.empty()) add_parts_of("linux-image-virtual");
  if (packages.empty())
    throw Error(Fault::unavailable, "apt offers neither linux-image-cloud-amd64 nor linux-image-virtual");
  for (const std::string& package : std::vector(packages)) add_parts_of(package);
  return packages;
}

Kernel unpack_kernel(const Apt& apt, const fs::path& root, const Progress& progress) {
  const std::vector<std::string> packages = kernel_packages(apt);
  report(progress, "Downloading the guests' kernel, " + packages.front());
  fs::remove_all(root);
  apt.unpack(packages, root);
  const auto image = find_file_starting(root, "vmlinuz");
  if (!image) throw Error(Fault::unavailable, packages.front() + " holds no vmlinuz");
  Kernel kernel = inspect_kernel(*image);
  // Some Ubuntu releases keep EROFS apart.
  if (!find_file_starting(kernel.modules, "erofs.ko") &&
      read_file(kernel.modules / "modules.builtin").find("/erofs.ko") == std::string::npos)
    apt.unpack({"linux-modules-extra-" + kernel.release}, root);
  return kernel;
}

}  // namespace

Kernel inspect_kernel(const fs::path& image) {
  const std::string release = kernel_release(image);
  const fs::path beside = fs::canonical(image).parent_path();
  const fs::path usual = beside.parent_path() / "lib/modules" / release;
  for (const fs::path& modules :
       {usual, beside.parent_path() / "usr/lib/modules" / release, beside / "lib/modules" / release, beside})
    if (fs::exists(modules / "modules.builtin")) return {image, release, modules};
  throw Error(Fault::invalid,
              "the modules of " + image.string() + " are not in " + usual.string() + " (it must hold modules.builtin)");
}

Kernel download_kernel(const fs::path& folder, const Progress& progress) {
  if (!find_program("apt-get") || !find_program("dpkg-deb"))
    throw Error(Fault::unavailable,
                std::string("the guests' kernel is fetched with apt, which this host lacks. ") + kOwnKernelAdvice);
  Apt apt(folder);
  try {
    return unpack_kernel(apt, folder / "root", progress);
  } catch (const Error& error) {
    if (error.fault() != Fault::unavailable) throw;
  }
  report(progress, "The host's package lists gave no kernel; fetching fresh ones");
  try {
    apt.refresh();
    return unpack_kernel(apt, folder / "root", progress);
  } catch (const Error& error) {
    throw Error(error.fault(), std::string("cannot download the guests' kernel: ") + error.what() +
                                   ". Check the network and apt's sources. Or: " + kOwnKernelAdvice);
  }
}

}  // namespace tercet::sandbox
