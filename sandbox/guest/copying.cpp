#include "guest/copying.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <map>

#include "common/fd.h"
#include "guest/boot.h"
#include "guest/entries.h"
#include "guest/files.h"
#include "guest/refusal.h"

namespace tercet::sandbox::agent {
namespace {

std::optional<wire::Placement> next_placement(int socket) {
  std::string message(1, '\0');
  if (receive_some(socket, message, kNoDeadline) == 0) return std::nullopt;
  while (const std::size_t missing = wire::missing_bytes(message)) {
    message.resize(message.size() + missing);
    receive_all(socket, std::span(message).last(missing), kNoDeadline);
  }
  return wire::unpack_placement(message);
}

void receive_contents(int socket, const std::string& path, std::uint64_t size) {
  const Fd file = open_file(path, O_WRONLY | O_CREAT | O_EXCL);
  std::array<char, 65536> block;
  for (std::size_t count = 0; size > 0; size -= count) {
    count = std::min<std::uint64_t>(size, block.size());
    receive_all(socket, {block.data(), count}, kNoDeadline);
    write_to_file(file.get(), {block.data(), count}, path);
  }
}

bool is_link_or_mount(const std::filesystem::path& path) {
  struct stat own{};
  struct stat parent{};
  return lstat(path.c_str(), &own) < 0 || stat(path.parent_path().c_str(), &parent) < 0 || S_ISLNK(own.st_mode) ||
         own.st_dev != parent.st_dev;
}

// A folder that is there keeps its contents, even behind a link. Anything else is replaced, and not written through.
void place(int socket, const wire::Placement& entry, const User& owner, const User& parents_owner) {
  const char* path = entry.path.c_str();
  const bool stays = S_ISDIR(entry.mode) && is_folder(path);
  if (stays && (!entry.renews || is_link_or_mount(path))) return;
  make_folders(std::filesystem::path(entry.path).parent_path(), parents_owner);
  if (!stays && unlink(path) < 0 && errno != ENOENT) refuse_errno("replace", path);
  if (S_ISDIR(entry.mode)) {
    make_folders(path, owner);
  } else if (S_ISLNK(entry.mode)) {
    if (symlink(entry.link.c_str(), path) < 0) refuse_errno("create", path);
  } else if (!entry.link.empty()) {
    if (link(entry.link.c_str(), path) < 0) refuse_errno("make the hard link", path);
    return;
  } else {
    receive_contents(socket, entry.path, entry.size);
  }
  const std::array<timespec, 2> times{{{0, UTIME_NOW}, {entry.modified_s, 0}}};
  if (lchown(path, owner.uid, owner.gid) < 0 || (!S_ISLNK(entry.mode) && chmod(path, entry.mode & 07777) < 0) ||
      utimensat(AT_FDCWD, path, times.data(), AT_SYMLINK_NOFOLLOW) < 0)
    refuse_errno("set the owner, mode and time of", path);
}

std::vector<std::string> matching_paths(const std::string& pattern) {
  std::vector<std::string> found{"/"};
  for (const std::filesystem::path& wanted : std::filesystem::path('/' + pattern).lexically_normal().relative_path()) {
    if (wanted.empty()) continue;
    for (const std::string& parent : std::exchange(found, {}))
      for (const FolderItem& item : read_folder(parent))
        if (item.name == wanted || fnmatch(wanted.c_str(), item.name.c_str(), 0) == 0)
          found.push_back(join_path(parent, item.name));
  }
  if (found.empty() && pattern.find_first_of("*?[") == std::string::npos)
    throw wire::Refusal(wire::Problem::not_found, "'" + pattern + "' is not in the stage that is copied from");
  return found;
}

class Packer {
 public:
  Packer(int socket, std::optional<std::uint32_t> permissions) : socket_(socket), permissions_(permissions) {}

  void add_file(const std::string& path, const struct stat& status, const std::string& destination) {
    if (S_ISSOCK(status.st_mode)) return;  // as in Docker
    wire::Placement entry{destination, status.st_mode, 0, status.st_mtime, "", status.st_uid, status.st_gid};
    entry.renews = true;
    if (permissions_) entry.mode = (status.st_mode & S_IFMT) | *permissions_;
    if (S_ISLNK(status.st_mode)) {
      entry.link = std::filesystem::read_symlink(path);
    } else if (S_ISREG(status.st_mode)) {
      if (status.st_nlink > 1)
        entry.link = linked_.try_emplace({status.st_dev, status.st_ino}, destination).first->second;
      if (entry.link == destination) entry.link.clear();
      if (entry.link.empty()) entry.size = status.st_size;
    } else if (!S_ISDIR(status.st_mode)) {
      throw wire::Refusal(wire::Problem::invalid, "'" + path + "' is not a file, a folder or a link");
    }
    pass_on(wire::pack_placement(entry));
    if (entry.size == 0) return;
    const Fd file = open_file(path, O_RDONLY);
    std::string block;
    for (std::uint64_t done = 0; done < entry.size; done += block.size()) {
      block.resize(std::min(entry.size - done, kBlockBytes));
      read_at(file.get(), block, done);
      pass_on(block);
    }
  }

  // What is mounted below the folder, such as /proc, is no part of the stage.
  void add_contents(const std::string& folder, dev_t device, const std::string& destination) {
    pass_on(wire::pack_placement({destination, S_IFDIR | 0755}));
    for (std::vector<std::string> pending{""}; !pending.empty();) {
      const std::string parent = std::move(pending.back());
      pending.pop_back();
      for (const FolderItem& item : read_folder(join_path(folder, parent))) {
        const std::string name = join_path(parent, item.name);
        const std::string path = join_path(folder, name);
        struct stat status{};
        if (lstat(path.c_str(), &status) < 0) refuse_errno("read", path);
        add_file(path, status, join_path(destination, name));
        if (item.is_folder && status.st_dev == device) pending.push_back(name);
      }
    }
  }

  void flush() { send_reply(socket_, wire::Output{.bytes = std::exchange(waiting_, {})}); }

 private:
  static constexpr std::uint64_t kBlockBytes = 65536;

  void pass_on(std::string_view bytes) {
    if (waiting_.append(bytes).size() >= kBlockBytes) flush();
  }

  int socket_;
  std::optional<std::uint32_t> permissions_;
  std::map<std::pair<dev_t, ino_t>, std::string> linked_;  // where a file of several names went first
  std::string waiting_;
};

}  // namespace

void serve_blocking(int socket, const wire::PlaceFiles& request) {
  const Accounts accounts = Accounts::read();
  const User user = accounts.find(request.caller.user);
  const User owner = accounts.find(request.owner);
  const auto resolve = [&](const std::string& path) { return normal_path(resolve_path(path, request.caller, user)); };
  bool lacks_modules = false;
  while (std::optional<wire::Placement> entry = next_placement(socket)) {
    entry->path = resolve(entry->path);
    if (!S_ISLNK(entry->mode) && !entry->link.empty()) entry->link = resolve(entry->link);
    if (S_ISLNK(entry->mode) && entry->path == "/lib")
      lacks_modules |= remove_bare_lib();  // a whole system onto scratch
    place(socket, *entry, request.owner.empty() ? User{.uid = entry->uid, .gid = entry->gid} : owner, owner);
  }
  if (lacks_modules) try_or_report(mount_modules);
  send_reply(socket, wire::Done{});
}

void serve_blocking(int socket, const wire::PackFiles& request) {
  const std::vector<std::string> paths = matching_paths(request.pattern);
  Packer packer(socket, request.permissions);
  for (const std::string& path : paths) {
    struct stat status{};
    if (stat(path.c_str(), &status) < 0) refuse_errno("read", path);
    const std::string name = request.into_folder || paths.size() > 1 ? path.substr(path.rfind('/') + 1) : "";
    if (S_ISDIR(status.st_mode))
      packer.add_contents(path, status.st_dev, request.destination);
    else
      packer.add_file(path, status, join_path(request.destination, name));
  }
  packer.flush();
  send_reply(socket, wire::Done{});
}

}  // namespace tercet::sandbox::agent
