#include <unistd.h>

#include "common/error.h"
#include "image/apt.h"
#include "image/documents.h"
#include "image/sources.h"
#include "image/workspace.h"

namespace tercet::sandbox {
namespace fs = std::filesystem;
namespace {

constexpr const char* kBaseSuite = "bookworm";

// A hook gets the new root as $1. The settings may hold a proxy's password, so they travel in the environment.
constexpr const char* kSetupHook = R"sh(printf '%s' "$TERCET_APT_SETTINGS" > "$1/etc/apt/apt.conf.d/99host")sh";

constexpr const char* kCustomizeHook = R"sh(set -e
chroot "$1" useradd --create-home --uid 1000 --user-group --groups sudo --shell /bin/bash user
cd "$1"
printf 'Defaults !fqdn\nuser ALL=(ALL:ALL) NOPASSWD: ALL\n' > etc/sudoers.d/user
chmod 440 etc/sudoers.d/user
printf '[global]\nbreak-system-packages = true\n' > etc/pip.conf
# Nothing of the host stays. apt's own example lists Debian's public mirrors.
rm -f etc/apt/apt.conf.d/99host etc/apt/sources.list.d/* etc/hostname etc/resolv.conf
cp usr/share/doc/apt/examples/sources.list etc/apt/sources.list
echo sandbox > etc/hostname
touch etc/resolv.conf
find var/lib/apt/lists -type f -delete
)sh";

std::vector<std::string> base_options() {
  return {"--variant=apt",
          "--architectures=amd64",
          "--include=python3,python-is-python3,python3-pip,python3-venv,sudo,ca-certificates,curl,git",
          "--include=procps,iproute2,netbase,e2fsprogs,mount,kmod",
          "--dpkgopt=path-exclude=/usr/share/man/man?/*",
          "--dpkgopt=path-exclude=/usr/share/locale/*",
          std::string("--setup-hook=") + kSetupHook,
          std::string("--customize-hook=") + kCustomizeHook,
          kBaseSuite};
}

Image base_settings() {
  return {
      .environment = {{"LANG", "C.UTF-8"}, {"PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}},
      .user = "user",
      .folder = "/home/user"};
}

// The host's own mirrors of Debian, as a sources.list. Empty if it has none.
std::string host_sources(Apt& apt) {
  const bool is_debian =
      fs::exists("/etc/os-release") && read_file("/etc/os-release").find("\nID=debian") != std::string::npos;
  if (is_debian && !apt.debian_mirror("Debian")) apt.refresh();
  const auto line = [&](const char* label, const std::string& suite) -> std::string {
    auto mirror = apt.debian_mirror(label);
    if (!mirror) return "";
    if (mirror->starts_with("file:")) mirror->replace(0, 4, "copy");  // the new root cannot see the host's files
    return "deb " + *mirror + " " + suite + " main\n";
  };
  const std::string archive = line("Debian", kBaseSuite);
  return archive.empty() ? "" : archive + line("Debian-Security", std::string(kBaseSuite) + "-security");
}

// In a mount namespace of its own where root may have one, so that a killed build leaves nothing mounted.
const char* bootstrap_mode() {
  const bool can_unshare = geteuid() == 0 && try_tool({.arguments = {"unshare", "--mount", "true"}}).status == 0;
  return can_unshare ? "--mode=unshare" : "--mode=auto";
}

}  // namespace

std::string base_image_recipe() {
  std::string recipe = write_config({.image = base_settings()});
  for (const std::string& option : base_options()) recipe += "\n" + option;
  return recipe;
}

Manifest build_base_image(const BlobStore& blobs, const fs::path& scratch, const Progress& progress) {
  Tool bootstrap{
      .arguments = {require_program("mmdebstrap", "mmdebstrap debian-archive-keyring uidmap"), bootstrap_mode()}};
  report(progress, "Building the image base (Debian with Python). This happens once, and takes a minute or two");
  for (std::string& option : base_options()) bootstrap.arguments.push_back(std::move(option));
  bootstrap.arguments.push_back(scratch / "base.tar");
  Apt apt(scratch);
  bootstrap.input = host_sources(apt);
  if (!bootstrap.input.empty()) bootstrap.arguments.emplace_back("-");
  bootstrap.environment = {"TERCET_APT_SETTINGS=" + apt.network_settings()};
  bootstrap.folder = "/";  // without root, it becomes users who cannot enter the caller's folders
  bootstrap.on_error_line = [&](std::string_view line) {
    if (line.starts_with("I: ") && line.ends_with("...")) report(progress, "base: " + std::string(line.substr(3)));
  };
  try {
    run_tool(bootstrap);
  } catch (const Error& error) {
    const char* needs =
        geteuid() == 0 ? "" : ", and without root the package uidmap and a line in /etc/subuid and /etc/subgid";
    throw Error(error.fault(),
                std::string("cannot build the image base, which needs a Debian mirror") + needs + ": " + error.what());
  }
  const std::string layer = blobs.add(scratch / "base.tar");
  replace_file(scratch / "config.json", write_config({.image = base_settings(), .tar_digests = {layer}}));
  return {.config = blobs.add(scratch / "config.json"), .layers = {layer}};
}

}  // namespace tercet::sandbox
