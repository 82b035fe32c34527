#include "guest/provisioning.h"

#include <fcntl.h>
#include <unistd.h>

#include <filesystem>

#include "common/fd.h"
#include "guest/boot.h"
#include "guest/entries.h"
#include "guest/files.h"
#include "guest/refusal.h"

namespace tercet::sandbox::agent {
namespace {

void append_line(const std::string& path, const std::string& line, unsigned mode) {
  const Fd file = open_file(path, O_WRONLY | O_CREAT | O_APPEND, mode);
  const std::string before = read_file(path);
  write_all(file.get(), (before.empty() || before.ends_with('\n') ? "" : "\n") + line + '\n');
}

std::optional<User> find_if_known(const Accounts& accounts, const std::string& who) try {
  return accounts.find(who);
} catch (const wire::Refusal&) {
  return std::nullopt;
}

void create_account(const Accounts& accounts, const std::string& name) {
  User user{.name = name, .uid = 1000, .home = "/home/" + name};
  const auto is_free = [&](std::uint32_t id) {
    return parse_integer(accounts.user_name(id)) == id && parse_integer(accounts.group_name(id)) == id;
  };
  while (!is_free(user.uid)) ++user.uid;
  const std::optional<User> in_own_group = find_if_known(accounts, ':' + name);
  user.gid = in_own_group ? in_own_group->gid : user.uid;
  const std::string group = std::to_string(user.gid);
  const char* shell = access("/bin/bash", X_OK) == 0 ? "/bin/bash" : "/bin/sh";
  append_line("/etc/passwd", name + ":x:" + std::to_string(user.uid) + ':' + group + "::" + user.home + ':' + shell,
              0644);
  if (!in_own_group) append_line("/etc/group", name + ":x:" + group + ':', 0644);
  append_line("/etc/shadow", name + ":*::0:99999:7:::", 0600);

  make_folders("/home", {});
  make_folders(user.home, user);
  if (chown(user.home.c_str(), user.uid, user.gid) < 0) refuse_errno("hand over", user.home);
  for (const FolderItem& item : read_folder("/etc/skel")) {
    const std::string model = join_path("/etc/skel", item.name);
    const Fd copy(std::filesystem::is_regular_file(model)
                      ? open(join_path(user.home, item.name).c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644)
                      : -1);
    if (copy && fchown(copy.get(), user.uid, user.gid) == 0) write_all(copy.get(), read_file(model));
  }
}

}  // namespace

void serve_blocking(int socket, const wire::AddUser& request) {
  const Accounts accounts = Accounts::read();
  if (!find_if_known(accounts, request.name)) create_account(accounts, request.name);
  if (request.with_sudo) {
    make_folders("/etc/sudoers.d", {});
    append_line("/etc/sudoers.d/" + request.name, request.name + " ALL=(ALL:ALL) NOPASSWD: ALL", 0440);
  }
  send_reply(socket, wire::Done{});
}

void serve_blocking(int socket, const wire::KeepRunFolders& /*request*/) {
  keep_run_folders();
  send_reply(socket, wire::Done{});
}

// Files keep their modes, since the overlay would copy each that is changed.
void serve_blocking(int socket, const wire::ShareFolder& request) {
  namespace fs = std::filesystem;
  if (!fs::exists(fs::symlink_status(request.path))) make_folders(request.path, {});
  const auto share = [](const fs::path& path) {
    const bool is_folder = fs::is_directory(fs::symlink_status(path));
    if (is_folder) fs::permissions(path, fs::perms::all, fs::perm_options::add);
    return is_folder;
  };
  if (share(request.path))
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(request.path))
      if (!entry.is_symlink() && entry.is_directory()) share(entry);
  send_reply(socket, wire::Done{});
}

}  // namespace tercet::sandbox::agent
