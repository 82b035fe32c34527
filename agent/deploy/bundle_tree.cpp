#include "deploy/bundle_tree.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <set>

#include "common/error.h"
#include "common/text.h"
#include "deploy/shared_libraries.h"
#include "memory/file_digest.h"

namespace tercet::agent {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxFolderDepth = 32;

fs::path checked_archive(const fs::path& archive) {
  const std::string name = archive.filename();
  if (name.starts_with('.') ||
      !(name.ends_with(".tar") || name.ends_with(".tar.gz") || name.ends_with(".tar.xz") || name.ends_with(".tar.zst")))
    throw Error(Fault::invalid, "a bundle's name must end in .tar, .tar.gz, .tar.xz or .tar.zst: " + archive.string());
  if (fs::exists(archive)) throw Error(Fault::conflict, archive.string() + " exists already");
  require_program("tar", "tar");
  return fs::absolute(archive);
}

// As sha256sum writes it.
std::string checksum_line(const std::string& digest, const std::string& name) {
  std::string escaped;
  for (const char letter : name) {
    if (letter == '\\' || letter == '\n') escaped += '\\';
    escaped += letter == '\n' ? 'n' : letter;
  }
  return (escaped == name ? "" : "\\") + digest + "  " + escaped + "\n";
}

}  // namespace

BundleTree::BundleTree(const fs::path& archive, Progress progress)
    : archive_(checked_archive(archive)),
      progress_(std::move(progress)),
      scratch_(archive_.parent_path()),
      root_(scratch_.path / archive_.filename().string().substr(0, archive_.filename().string().rfind(".tar"))) {}

void BundleTree::add(const fs::path& source, const fs::path& place) {
  if (!fs::is_directory(source)) {
    add_file(source, place);
    return;
  }
  add_folder(place);
  for (fs::recursive_directory_iterator entry(source, fs::directory_options::follow_directory_symlink), end;
       entry != end; ++entry) {
    const fs::path inside = place / entry->path().lexically_relative(source);
    if (entry.depth() > kMaxFolderDepth)
      throw Error(Fault::invalid, source.string() + " is over 32 folders deep, or has a link that leads back into it");
    if (!entry->is_directory())
      add_file(entry->path(), inside);
    else if (fs::equivalent(entry->path(), scratch_.path))
      entry.disable_recursion_pending();
    else
      add_folder(inside);
  }
}

void BundleTree::add_folder(const fs::path& place) { fs::create_directories(root_ / place); }

void BundleTree::add_file(const fs::path& source, const fs::path& place) {
  if (!fs::is_regular_file(source))
    throw Error(Fault::not_found, "cannot pack " + source.string() + ": " +
                                      (fs::exists(source) ? "it is not a regular file" : "there is no such file"));
  if (fs::exists(root_ / place)) {
    if (fs::equivalent(root_ / place, source)) return;
    throw Error(Fault::conflict, "cannot pack " + source.string() + ": the bundle has another " + place.string());
  }
  add_folder(place.parent_path());
  fs::create_symlink(fs::canonical(source), root_ / place);
}

void BundleTree::add_text(const fs::path& place, const std::string& text, unsigned mode) {
  add_folder(place.parent_path());
  fs::remove(root_ / place);
  write_all(open_file(root_ / place, O_WRONLY | O_CREAT | O_EXCL, mode).get(), text);
}

fs::path BundleTree::free_place(const fs::path& folder, const fs::path& source) const {
  fs::path place = folder / source.filename();
  for (int number = 2; fs::exists(root_ / place) && !fs::equivalent(root_ / place, source); ++number)
    place = folder / std::to_string(number) / source.filename();
  return place;
}

// The program shares a folder with its loader, since programs that look beside /proc/self/exe will find the loader.
// The path is an argument and not a variable, so that the programs which this one starts keep their own libraries.
void BundleTree::add_launcher(const std::string& name, const std::string& loader) {
  std::string script = "#!/bin/sh\nhere=$(dirname \"$(readlink -f \"$0\")\")/../programs/" + shell_word(name) + "\n";
  if (fs::exists(root_ / "programs" / name / "gconv")) script += "export GCONV_PATH=\"$here/gconv\"\n";
  script += loader.empty() ? "exec " : "exec \"$here\"/" + shell_word(loader) + " --library-path \"$here\" ";
  add_text(fs::path("bin") / name, script + "\"$here\"/" + shell_word(name) + " \"$@\"\n", 0755);
}

fs::path BundleTree::add_program(const fs::path& program, const std::map<std::string, fs::path>& opened) {
  const std::string name = program.filename();
  const fs::path folder = fs::path("programs") / name;
  const SharedLibraries libraries = find_shared_libraries(fs::canonical(program), opened, progress_);
  add_file(program, folder / name);
  for (const auto& [wanted, file] : libraries.files) add_file(file, folder / wanted);
  if (const auto libc = libraries.files.find("libc.so.6"); libc != libraries.files.end()) {
    const fs::path encodings = fs::canonical(libc->second).parent_path() / "gconv";  // iconv opens these
    if (fs::is_directory(encodings)) add(encodings, folder / "gconv");
  }
  add_launcher(name, libraries.loader);
  progress_("packing " + program.string() + " with " + std::to_string(libraries.files.size()) + " libraries");
  return fs::path("bin") / name;
}

std::optional<fs::path> BundleTree::add_if_packed(const fs::path& launcher) {
  const fs::path real = fs::canonical(launcher);
  const fs::path bundle = real.parent_path().parent_path();
  const fs::path folder = "programs" / real.filename();
  if (!fs::exists(bundle / "BUNDLE.txt") || !fs::is_directory(bundle / folder)) return std::nullopt;
  add(bundle / folder, folder);
  add_file(real, "bin" / real.filename());
  return "bin" / real.filename();
}

void BundleTree::add_this_program(const std::map<std::string, fs::path>& opened) {
  const fs::path self = fs::read_symlink("/proc/self/exe");
  if (!self.filename().string().starts_with("ld-")) {
    add_program(self, opened);
    return;
  }
  const fs::path folder = "programs/tercet-agent";  // we run from a bundle, so the work is done
  add(self.parent_path(), folder);
  for (const auto& [wanted, file] : opened)
    if (!fs::exists(root_ / folder / wanted)) add_file(file, folder / wanted);
  add_launcher("tercet-agent", self.filename());
}

void BundleTree::write() {
  std::set<fs::path> files;
  for (const auto& entry : fs::recursive_directory_iterator(root_))
    if (entry.is_regular_file()) files.insert(entry.path());
  std::string checksums;
  for (const fs::path& file : files)
    if (file != root_ / "SHA256SUMS") checksums += checksum_line(file_digest(file), file.lexically_relative(root_));
  add_text("SHA256SUMS", checksums);

  const fs::path draft = scratch_.path / archive_.filename();
  run_tool({.arguments = {"tar", "--create", "--auto-compress", "--dereference", "--sort=name", "--owner=0",
                          "--group=0", "--numeric-owner", "--force-local", "--file", draft, "--", root_.filename()},
            .environment = {"TAR_OPTIONS="},
            .folder = scratch_.path,
            .limit = std::chrono::hours(24)});
  checked(fsync(open_file(draft, O_RDONLY).get()), "write the bundle to disk");
  fs::rename(draft, archive_);
  sync_folder(archive_.parent_path());
}

}  // namespace tercet::agent
