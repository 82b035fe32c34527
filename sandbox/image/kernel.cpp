#include "image/kernel.h"

#include <archive.h>
#include <fcntl.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <optional>

#include "common/error.h"
#include "image/apt.h"
#include "image/archive.h"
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

// The boot protocol again: where the payload lies after the set-up code. Its last 4 bytes are its size when unpacked.
std::string_view kernel_payload(std::string_view image) {
  constexpr std::size_t kSetupSectors = 0x1f1;
  constexpr std::size_t kPayloadFields = 0x248;
  std::array<std::uint32_t, 2> offset_and_length{};
  if (image.size() < kPayloadFields + sizeof(offset_and_length)) return {};
  std::memcpy(offset_and_length.data(), &image[kPayloadFields], sizeof(offset_and_length));
  const std::size_t start = (static_cast<unsigned char>(image[kSetupSectors]) + 1UL) * 512 + offset_and_length[0];
  return image.substr(std::min(start, image.size()), offset_and_length[1]);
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

void extract_elf_kernel(const fs::path& image, const fs::path& into) {
  constexpr std::uint32_t kMostElfBytes = 1U << 30;
  const std::string bytes = read_file(image);
  std::string_view payload = kernel_payload(bytes);
  std::uint32_t size = 0;
  if (payload.size() > sizeof(size)) std::memcpy(&size, payload.end() - sizeof(size), sizeof(size));
  if (size > 0 && !payload.starts_with("\x1f\x8b")) payload.remove_suffix(sizeof(size));  // gzip ends so by itself

  const ArchiveHandle reader(archive_read_new(), archive_read_free);
  for (const auto enable :
       {archive_read_support_filter_gzip, archive_read_support_filter_zstd, archive_read_support_filter_xz,
        archive_read_support_filter_lz4, archive_read_support_filter_bzip2, archive_read_support_format_raw})
    enable(reader.get());
  archive_entry* whole = nullptr;
  const bool opened = size <= kMostElfBytes &&
                      archive_read_open_memory(reader.get(), payload.data(), payload.size()) == ARCHIVE_OK &&
                      archive_read_next_header(reader.get(), &whole) == ARCHIVE_OK;
  std::string elf(opened ? size : 0, '\0');
  if (!opened || archive_read_data(reader.get(), elf.data(), size) != size || !elf.starts_with("\177ELF"))
    throw Error(Fault::invalid, image.string() + " holds no kernel packed with gzip, zstd, xz, lz4 or bzip2");
  write_all(open_file(into, O_WRONLY | O_CREAT | O_TRUNC, 0644).get(), elf);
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
