#include "guest/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <filesystem>

#include "common/fd.h"
#include "guest/accounts.h"
#include "guest/entries.h"
#include "guest/refusal.h"

namespace tercet::sandbox::agent {
namespace {

using FileBlock = std::array<char, 65536>;

// A request's path, as its caller means it.
struct Target {
  Target(const wire::Caller& caller, const std::string& asked)
      : accounts(Accounts::read()), user(accounts.find(caller.user)), path(resolve_path(asked, caller, user)) {}

  wire::Entry entry() const {
    auto found = describe(path, accounts);
    if (!found) refuse_errno("find", path);
    return std::move(*found);
  }
  void make_parents() const { make_folders(std::filesystem::path(path).parent_path(), user); }

  Accounts accounts;
  User user;
  std::string path;
};

}  // namespace

void send_reply(int socket, const wire::Reply& reply) { write_all(socket, wire::pack_reply(reply)); }

void serve_blocking(int socket, const wire::ReadFile& request) {
  const Target target(request.caller, request.path);
  struct stat status{};
  if (stat(target.path.c_str(), &status) < 0) {
    if (errno != ENOENT) refuse_errno("open", target.path);
    throw wire::Refusal(wire::Problem::not_found, "path '" + target.path + "' does not exist");
  }
  if (!S_ISREG(status.st_mode)) {
    const char* what = S_ISDIR(status.st_mode) ? "' is a directory" : "' is not a regular file";
    throw wire::Refusal(wire::Problem::invalid, "path '" + target.path + what);
  }
  const Fd file(open(target.path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) refuse_errno("open", target.path);
  const off_t offset = request.offset < 0 ? std::max<off_t>(status.st_size + request.offset, 0) : request.offset;
  if (offset > 0 && lseek(file.get(), std::min(offset, status.st_size), SEEK_SET) < 0)
    refuse_errno("seek in", target.path);

  wire::Entry entry = target.entry();
  entry.size = status.st_size;  // not a link's own
  send_reply(socket, entry);
  FileBlock block;
  while (const ssize_t count = read(file.get(), block.data(), block.size())) {
    if (count < 0) refuse_errno("read", target.path);
    write_all(socket, wire::pack_output_header(wire::Source::out, count));
    write_all(socket, {block.data(), static_cast<std::size_t>(count)});
  }
  send_reply(socket, wire::Done{});
}

void serve_blocking(int socket, const wire::WriteFile& request) {
  const Target target(request.caller, request.path);
  if (is_folder(target.path)) throw wire::Refusal(wire::Problem::invalid, "path is a directory: " + target.path);
  target.make_parents();
  // Without O_NONBLOCK, a named pipe that nobody reads would hold this thread for ever.
  const Fd file(open(target.path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_NONBLOCK | O_NOCTTY | O_CLOEXEC, 0666));
  struct stat status{};
  if (!file || fstat(file.get(), &status) < 0) refuse_errno("open", target.path);
  fcntl(file.get(), F_SETFL, 0);
  // Some file systems, such as /proc and FAT, have no owners to set.
  if (S_ISREG(status.st_mode) && fchown(file.get(), target.user.uid, target.user.gid) < 0 && errno != EPERM)
    refuse_errno("hand over", target.path);

  FileBlock block;
  while (const ssize_t count = checked(read(socket, block.data(), block.size()), "receive a file"))
    write_to_file(file.get(), {block.data(), static_cast<std::size_t>(count)}, target.path);
  if (request.permissions && fchmod(file.get(), *request.permissions) < 0) refuse_errno("set the mode of", target.path);
  replace_metadata(file.get(), target.path, request.metadata);
  send_reply(socket, target.entry());
}

void serve_blocking(int socket, const wire::StatPath& request) {
  send_reply(socket, Target(request.caller, request.path).entry());
}

void serve_blocking(int socket, const wire::ListFolder& request) {
  const Target target(request.caller, request.path);
  require_folder(target.path);

  struct Pending {
    std::string path;
    std::uint32_t levels_below;
  };
  std::vector<Pending> pending;  // the next one last
  const auto enter = [&](const std::string& folder, std::uint32_t levels) {
    const std::vector<FolderItem> items = read_folder(folder);
    for (std::size_t index = items.size(); index-- > 0;)
      pending.push_back({join_path(folder, items[index].name), items[index].is_folder ? levels - 1 : 0});
  };
  enter(target.path, std::max(request.depth, 1U));

  std::string replies;
  while (!pending.empty()) {
    const Pending next = std::move(pending.back());
    pending.pop_back();
    if (const auto entry = describe(next.path, target.accounts)) replies += wire::pack_reply(*entry);
    if (next.levels_below > 0) enter(next.path, next.levels_below);
    if (replies.size() >= sizeof(FileBlock)) write_all(socket, std::exchange(replies, {}));
  }
  write_all(socket, replies + wire::pack_reply(wire::Done{}));
}

void serve_blocking(int socket, const wire::MakeFolder& request) {
  const Target target(request.caller, request.path);
  if (is_folder(target.path)) throw wire::Refusal(wire::Problem::exists, "directory already exists: " + target.path);
  make_folders(target.path, target.user);
  send_reply(socket, target.entry());
}

void serve_blocking(int socket, const wire::MovePath& request) {
  const Target source(request.caller, request.source);
  const Target destination(request.caller, request.destination);
  source.entry();  // A missing source must leave no new folders behind.
  destination.make_parents();
  if (rename(source.path.c_str(), destination.path.c_str()) < 0)
    refuse_errno("move '" + source.path + "' to", destination.path);
  send_reply(socket, destination.entry());
}

void serve_blocking(int socket, const wire::RemovePath& request) {
  // Elsewhere an empty path is the default folder. Here that would be a costly slip.
  if (request.path.empty()) throw wire::Refusal(wire::Problem::invalid, "the path to remove is empty");
  const Target target(request.caller, request.path);
  std::error_code error;
  std::filesystem::remove_all(target.path, error);
  errno = error.value();
  if (error) refuse_errno("remove", target.path);
  send_reply(socket, wire::Done{});
}

void serve_blocking(int socket, const wire::SyncDisk& /*request*/) {
  sync();
  // Only this form reports a write that failed.
  checked(syncfs(open_file("/", O_RDONLY | O_DIRECTORY).get()), "write the disk");
  send_reply(socket, wire::Done{});
}

}  // namespace tercet::sandbox::agent
