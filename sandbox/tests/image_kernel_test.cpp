#include <archive.h>
#include <archive_entry.h>

#include "image/archive.h"
#include "image/guest_system.h"
#include "image/kernel.h"
#include "tests/image_support.h"

namespace tercet::sandbox::image_test {
namespace {

// A kernel that cannot boot, but whose modules the real depmod understands. The end-to-end tests boot a real one.
class GuestKernel : public ImageTest {
 protected:
  GuestKernel() {
    std::string image(0x400, '\0');
    image.replace(0x202, 4, "HdrS").replace(0x20f, 1, "\1").replace(0x300, 12, "9.9-test (x)");
    write(root_ / "boot/vmlinuz-9.9-test", image);
    write(modules_ / "modules.builtin", "kernel/ext4.ko\nkernel/virtio_mmio.ko\nkernel/virtio_console.ko\n");
    write(modules_ / "modules.order", "");
    add_module("ring", "", "xz");
    add_module("virtio_blk", "ring", "zstd");
    add_module("virtio_net", "ring", "gzip");
    for (const char* name : {"erofs", "overlay", "loop"}) add_module(name, "", "");
  }

  void add_module(const std::string& name, const std::string& needs, const std::string& compressor) {
    run_tool({.arguments = {"as", "-o", home_ / name},
              .input = ".section __ksymtab_strings,\"a\"\n.asciz \"" + name + "\"\n.data\n.quad " +
                       (needs.empty() ? "0" : needs) + "\n"});
    const Files endings{{"", ".ko"}, {"xz", ".ko.xz"}, {"zstd", ".ko.zst"}, {"gzip", ".ko.gz"}};
    write(modules_ / "kernel" / (name + endings.at(compressor)), compress(compressor, read_file(home_ / name)));
  }

  GuestSystem prepare(const std::string& agent) const { return prepare_guest_system(home_ / "cache", agent, {}); }

  static Files unpack(const fs::path& cpio) {
    const ArchiveHandle reader(archive_read_new(), archive_read_free);
    archive_read_support_format_cpio(reader.get());
    archive_read_open_filename(reader.get(), cpio.c_str(), 4096);
    Files files;
    for (archive_entry* entry = nullptr; archive_read_next_header(reader.get(), &entry) == ARCHIVE_OK;) {
      std::string& contents = files[archive_entry_pathname(entry)];
      contents.resize(archive_entry_size(entry));
      archive_read_data(reader.get(), contents.data(), contents.size());
    }
    return files;
  }

  void build_package(const std::string& name, const fs::path& root, const std::string& more) const {
    const std::string control = "Package: " + name + "\nVersion: 1\nArchitecture: all\nDescription: test\n" + more;
    write(root / "DEBIAN/control", control);
    fs::permissions(root / "DEBIAN", static_cast<fs::perms>(0755));
    const fs::path package = home_ / "mirror" / (name + ".deb");
    run_tool({.arguments = {"dpkg-deb", "--build", root, package}});
    write(home_ / "mirror/Packages", read_file(home_ / "mirror/Packages") + control + "Filename: " + name +
                                         ".deb\nSize: " + std::to_string(fs::file_size(package)) +
                                         "\nSHA256: " + digest(read_file(package)).substr(7) + "\n\n");
  }

  fs::path root_ = home_ / "root";
  fs::path modules_ = root_ / "lib/modules/9.9-test";
};

TEST_F(GuestKernel, GivesItsElfProgramWhateverItIsPackedWith) {
  const fs::path image = root_ / "boot/vmlinuz-9.9-test";
  const std::string elf = "\177ELF" + std::string(100'000, 'k');
  const auto word = [](std::uint32_t number) { return std::string(reinterpret_cast<const char*>(&number), 4); };
  const auto pack = [&, head = read_file(image)](const std::string& payload) {
    write(image, std::string(head).replace(0x1f1, 1, "\1").replace(0x248, 8, word(3) + word(payload.size())) + "..." +
                     payload + "more code");
  };
  for (const std::string compressor : {"gzip", "xz", "zstd"}) {
    pack(compress(compressor, elf) + (compressor == "gzip" ? "" : word(elf.size())));
    extract_elf_kernel(image, home_ / "vmlinux");
    EXPECT_EQ(read_file(home_ / "vmlinux"), elf) << compressor;
  }
  for (const std::string& payload : {std::string(), "unknown" + word(7), compress("xz", elf) + word(elf.size() + 1)}) {
    pack(payload);
    EXPECT_THROW(extract_elf_kernel(image, home_ / "vmlinux"), Error);
  }
}

TEST_F(GuestKernel, OfTheOperatorGetsItsModulesInLoadingOrder) {
  set_variable("TERCET_GUEST_KERNEL", root_ / "boot/vmlinuz-9.9-test");
  const GuestSystem system = prepare("agent");
  const auto module = [&](const char* name) { return read_file(home_ / name); };
  EXPECT_EQ(unpack(system.initramfs), (Files{{"init", "agent"},
                                             {"dev", ""},
                                             {"dev/console", ""},
                                             {"modules", ""},
                                             {"modules/00-ring.ko", module("ring")},
                                             {"modules/01-virtio_blk.ko", module("virtio_blk")},
                                             {"modules/02-virtio_net.ko", module("virtio_net")},
                                             {"modules/03-erofs.ko", module("erofs")},
                                             {"modules/04-overlay.ko", module("overlay")}}));
  run_tool({.arguments = {"fsck.erofs", "--extract=" + (home_ / "disk").string(), system.modules_disk}});
  EXPECT_EQ(read_file(home_ / "disk/kernel/loop.ko"), module("loop"));
  EXPECT_NE(read_file(home_ / "disk/modules.dep").find("kernel/virtio_blk.ko: kernel/ring.ko"), std::string::npos);

  fs::remove_all(modules_);  // the cache is enough from here on
  for (int version = 0; version < 12; ++version)
    EXPECT_EQ(unpack(prepare(std::to_string(version)).initramfs).at("init"), std::to_string(version));
  EXPECT_EQ(std::distance(fs::directory_iterator(system.initramfs.parent_path()), {}), 8);
}

TEST_F(GuestKernel, ThatCannotServeIsRefusedWithTheReason) {
  const auto refused = [&](const fs::path& kernel, const char* words) {
    set_variable("TERCET_GUEST_KERNEL", kernel);
    return fails_with(Fault::invalid, words, [&] { prepare("agent"); });
  };
  EXPECT_TRUE(refused(home_ / "none", "TERCET_GUEST_KERNEL"));
  EXPECT_TRUE(refused(home_ / "loop", "bzImage"));
  fs::remove(modules_ / "kernel/erofs.ko");
  EXPECT_TRUE(refused(root_ / "boot/vmlinuz-9.9-test", "guests need erofs"));
  fs::remove_all(modules_);
  EXPECT_TRUE(refused(root_ / "boot/vmlinuz-9.9-test", "lib/modules/9.9-test"));
}

TEST_F(GuestKernel, ComesFromAptWithoutPackageListsAndInUbuntusPieces) {
  write(home_ / "mirror/Packages", "");
  write(home_ / "extra/lib/modules/9.9-test/kernel/erofs.ko", read_file(home_ / "erofs"));
  fs::remove(modules_ / "kernel/erofs.ko");
  fs::create_directories(home_ / "image");
  fs::rename(root_ / "boot", home_ / "image/boot");
  build_package("linux-image-virtual", home_ / "meta", "Depends: linux-image-9.9-test\n");
  build_package("linux-image-9.9-test", home_ / "image", "Depends: kmod, linux-modules-9.9-test\n");
  build_package("linux-modules-9.9-test", root_, "");
  build_package("linux-modules-extra-9.9-test", home_ / "extra", "");

  const fs::path host = home_ / "host";
  write(host / "etc/apt/sources.list", "deb [trusted=yes] copy:" + (home_ / "mirror").string() + " ./\n");
  write(host / "etc/apt/apt.conf.d/hook", "APT::Update::Post-Invoke {\"touch " + (home_ / "hook").string() + "\";};\n");
  write(host / "var/lib/dpkg/status", "");
  write(home_ / "apt.conf", "Dir \"" + host.string() + "\";\n");
  set_variable("APT_CONFIG", home_ / "apt.conf");
  set_variable("TERCET_GUEST_KERNEL", "");
  const GuestSystem system = prepare("agent");
  EXPECT_EQ(read_file(system.kernel), read_file(home_ / "image/boot/vmlinuz-9.9-test"));
  EXPECT_TRUE(unpack(system.initramfs).contains("modules/03-erofs.ko"));
  EXPECT_FALSE(fs::exists(home_ / "hook"));

  fs::remove_all(home_ / "cache");
  fs::remove_all(home_ / "mirror");
  EXPECT_TRUE(fails_with(Fault::unavailable, "cannot download the guests' kernel", [&] { prepare("agent"); }));
}

}  // namespace
}  // namespace tercet::sandbox::image_test
