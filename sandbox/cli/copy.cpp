#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <charconv>
#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/output.h"

namespace tercet::sandbox {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxCopyDepth = 256;

struct CopyPlace {
  std::string sandbox_id;  // empty on this machine
  std::string path;
};

// ID:PATH, unless a slash comes before the colon.
CopyPlace parse_copy_place(const std::string& text) {
  const std::size_t colon = text.find(':');
  if (colon == std::string::npos || colon == 0 || text.find('/') < colon) return {"", text};
  return {text.substr(0, colon), colon + 1 == text.size() ? "." : text.substr(colon + 1)};
}

// As with cp, FOLDER/. stands for the folder's contents.
std::string last_name(std::string path) {
  while (path.ends_with('/')) path.pop_back();
  const std::string name = fs::path(path).filename();
  return name.empty() || name == ".." ? "." : name;
}

bool is_folder_entry(const Json& entry) { return entry.value("type", "") == "FILE_TYPE_DIRECTORY"; }

class Copier {
 public:
  Copier(const std::string& sandbox_id, const std::string& user)
      : client_(Endpoint::from_environment()), guest_(GuestAccess::look_up(client_, sandbox_id, user)) {}

  void upload(const std::string& source, const std::string& destination) {
    if (!fs::exists(source)) throw Error(Fault::not_found, "there is no file or folder " + source);
    const bool into = destination.ends_with('/') || is_guest_folder(destination);
    upload_entry(source, into ? fs::path(destination) / last_name(source) : fs::path(destination), true);
  }

  void download(const std::string& source, const std::string& destination) {
    Json entry = call("Stat", source).at("entry");
    entry.erase("symlinkText");  // what is named is followed; links below it are copied as links
    if (destination.ends_with('/')) fs::create_directories(destination);
    const fs::path target =
        fs::is_directory(destination) ? fs::path(destination) / last_name(source) : fs::weakly_canonical(destination);
    const Fd parent = open_file(fs::absolute(target).parent_path(), O_PATH | O_DIRECTORY);
    download_entry(entry, source, parent.get(), target.filename(), 0);
  }

  Json totals() const { return {{"files", files_}, {"bytes", bytes_}}; }

 private:
  Json call(const std::string& procedure, const std::string& path) {
    return parse_json(client_.perform(guest_.call_transfer("filesystem.Filesystem/" + procedure, {{"path", path}})));
  }

  bool is_guest_folder(const std::string& path) {
    try {
      return is_folder_entry(call("Stat", path).at("entry"));
    } catch (const HttpError& error) {
      if (error.status() != 404) throw;
      return false;
    }
  }

  void upload_entry(const fs::path& source, const fs::path& target, bool named) {  // NOLINT(misc-no-recursion)
    if (!named && fs::is_symlink(source)) {
      run_quietly(client_, guest_, {"ln", "-sfn", "--", fs::read_symlink(source), resolved(target)});
      ++files_;
    } else if (fs::is_directory(source)) {
      if (!is_guest_folder(target)) call("MakeDir", target);
      for (const fs::path& child : fs::directory_iterator(source))
        upload_entry(child, target / child.filename(), false);
    } else if (named || fs::is_regular_file(source)) {
      upload_file(source, target);
    } else {
      throw Error(Fault::invalid, source.string() + " is not a file, a folder or a link");
    }
  }

  // Files are relative to the user's home, and commands to their own folder.
  std::string resolved(const fs::path& target) {
    if (target.is_absolute()) return target;
    return fs::path(call("Stat", target.parent_path()).at("entry").at("path").get<std::string>()) / target.filename();
  }

  void upload_file(const fs::path& source, const std::string& target) {
    const Fd file = open_file(source, O_RDONLY);
    std::array<char, 4> mode{};
    std::to_chars(mode.data(), &mode.back(), static_cast<int>(fs::status(source).permissions() & fs::perms::all), 8);
    Transfer transfer = guest_.file_transfer("POST", target);
    transfer.url += std::string("&mode=") + mode.data();
    transfer.headers.add("Content-Type", "application/octet-stream");
    transfer.body_file = file.get();
    client_.perform(transfer);
    ++files_;
    bytes_ += file_size(file.get());
  }

  // The guest chooses the names, so each is one component, made in an open folder, and no link is ever followed.
  // NOLINTNEXTLINE(misc-no-recursion)
  void download_entry(const Json& entry, const fs::path& source, int parent, const std::string& name, int depth) {
    if (depth > kMaxCopyDepth) throw Error(Fault::invalid, "folders are nested more than 256 deep");
    if (entry.contains("symlinkText")) {
      unlinkat(parent, name.c_str(), 0);
      if (symlinkat(entry.value("symlinkText", "").c_str(), parent, name.c_str()) < 0) throw_errno("link " + name);
      ++files_;
    } else if (is_folder_entry(entry)) {
      if (mkdirat(parent, name.c_str(), 0777) < 0 && errno != EEXIST) throw_errno("make the folder " + name);
      const Fd folder(openat(parent, name.c_str(), O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
      if (!folder) throw_errno("open the folder " + name);
      for (const Json& child : call("ListDir", source).value("entries", Json::array())) {
        const std::string child_name = child.value("name", "");
        if (child_name.empty() || child_name == "." || child_name == ".." ||
            child_name.find_first_of(std::string_view("/\0", 2)) != std::string::npos)
          throw Error(Fault::invalid, "the sandbox lists an impossible name in " + source.string());
        download_entry(child, source / child_name, folder.get(), child_name, depth + 1);
      }
    } else {
      download_file(source, parent, name, entry.value("mode", 0644U) & 0777U);
    }
  }

  // The old file stays until the new one is whole. A device or a pipe is written in place.
  void download_file(const std::string& source, int parent, const std::string& name, unsigned mode) {
    struct stat old{};
    const bool in_place = fstatat(parent, name.c_str(), &old, AT_SYMLINK_NOFOLLOW) == 0 &&
                          (S_ISCHR(old.st_mode) || S_ISFIFO(old.st_mode));
    const std::string draft = in_place ? name : ".tercet-" + to_hex(random_bytes(8));
    const Fd file(openat(parent, draft.c_str(), O_WRONLY | O_CLOEXEC | (in_place ? 0 : O_CREAT | O_EXCL), mode));
    if (!file) throw_errno("write " + name);
    Transfer transfer = guest_.file_transfer("GET", source);
    transfer.on_bytes = [&](std::string_view bytes) {
      write_all(file.get(), bytes);
      bytes_ += bytes.size();
    };
    try {
      client_.perform(transfer);
      if (!in_place && renameat(parent, draft.c_str(), parent, name.c_str()) < 0) throw_errno("write " + name);
    } catch (...) {
      if (!in_place) unlinkat(parent, draft.c_str(), 0);
      throw;
    }
    ++files_;
  }

  Client client_;
  GuestAccess guest_;
  std::uint64_t files_ = 0;
  std::uint64_t bytes_ = 0;
};

}  // namespace

void copy_command(const std::string& source, const std::string& destination, const std::string& user, bool json) {
  const CopyPlace from = parse_copy_place(source);
  const CopyPlace to = parse_copy_place(destination);
  if (from.sandbox_id.empty() == to.sandbox_id.empty())
    throw Error(Fault::invalid, "exactly one of the two paths must be in a sandbox, written ID:PATH");
  Copier copier(from.sandbox_id + to.sandbox_id, user);
  if (from.sandbox_id.empty())
    copier.upload(from.path, to.path);
  else
    copier.download(from.path, to.path);
  if (json) print_json(copier.totals());
}

}  // namespace tercet::sandbox
