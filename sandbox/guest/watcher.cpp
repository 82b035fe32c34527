#include "guest/watcher.h"

#include <linux/magic.h>
#include <sys/vfs.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

#include "guest/accounts.h"
#include "guest/entries.h"
#include "guest/refusal.h"

namespace tercet::sandbox::agent {
namespace {

constexpr std::size_t kMaxUnreadChanges = 65536;
constexpr std::uint32_t kWatchedEvents =
    IN_CREATE | IN_MODIFY | IN_ATTRIB | IN_DELETE | IN_MOVE | IN_DELETE_SELF | IN_MOVE_SELF | IN_ONLYDIR;

[[noreturn]] void refuse_lost_changes() {
  throw wire::Refusal(wire::Problem::other, "the watcher fell too far behind, and changes were lost");
}

bool on_network_mount(const std::string& path) {
  constexpr std::array<std::uint32_t, 5> kKinds{NFS_SUPER_MAGIC, SMB_SUPER_MAGIC, CIFS_SUPER_MAGIC, SMB2_SUPER_MAGIC,
                                                FUSE_SUPER_MAGIC};
  struct statfs status{};
  return statfs(path.c_str(), &status) == 0 && std::ranges::count(kKinds, status.f_type) > 0;
}

std::optional<wire::ChangeKind> kind_of_change(std::uint32_t mask) {
  if ((mask & (IN_CREATE | IN_MOVED_TO)) != 0) return wire::ChangeKind::create;
  if ((mask & IN_MODIFY) != 0) return wire::ChangeKind::write;
  if ((mask & IN_ATTRIB) != 0) return wire::ChangeKind::chmod;
  if ((mask & (IN_DELETE | IN_DELETE_SELF)) != 0) return wire::ChangeKind::remove;
  if ((mask & (IN_MOVED_FROM | IN_MOVE_SELF)) != 0) return wire::ChangeKind::rename;
  return std::nullopt;
}

class Watching : public Task {
 public:
  Watching(Loop& loop, Channel& channel, const wire::WatchFolder& request)
      : channel_(channel), watcher_(loop, request) {
    channel_.reply(wire::Done{});
  }
  void advance() override {
    watcher_.advance();
    while (channel_.has_room() && watcher_.has_news()) watcher_.send_changes(channel_);
  }

 private:
  Channel& channel_;
  Watcher watcher_;
};

}  // namespace

Watcher::Watcher(Loop& loop, const wire::WatchFolder& request)
    : root_(resolve_path(request.path, request.caller, Accounts::read().find(request.caller.user))),
      recursive_(request.recursive),
      with_entries_(request.with_entries) {
  require_folder(root_);
  if (!request.network_mounts && on_network_mount(root_))
    throw wire::Refusal(wire::Problem::invalid, "cannot watch path on network filesystem: " + root_);
  events_ = Watched(loop, Fd(checked(inotify_init1(IN_NONBLOCK | IN_CLOEXEC), "create another watcher")));
  watch_tree("", false);
}

// A new folder may fill before it is watched, so what it already holds is reported as created.
void Watcher::watch_tree(const std::string& top, bool is_new) {
  for (std::vector<std::string> pending{top}; !pending.empty();) {
    const std::string folder = std::move(pending.back());
    pending.pop_back();
    const std::string path = join_path(root_, folder);
    const int watch = inotify_add_watch(events_.get(), path.c_str(), kWatchedEvents);
    if (watch < 0 && errno == ENOSPC)
      throw wire::Refusal(wire::Problem::other, "too many folders to watch: raise fs.inotify.max_user_watches");
    if (watch < 0 && folder.empty()) refuse_errno("watch", path);
    if (watch < 0) continue;  // It is gone again.
    folders_[watch] = folder;
    if (!recursive_) return;
    for (const FolderItem& item : read_folder(path)) {
      if (is_new) record(wire::ChangeKind::create, join_path(folder, item.name));
      if (item.is_folder) pending.push_back(join_path(folder, item.name));
    }
  }
}

void Watcher::forget_tree(const std::string& top) {
  const std::string below = top + "/";
  std::erase_if(folders_, [&](const auto& watched) {
    const bool inside = watched.second == top || watched.second.starts_with(below);
    if (inside) inotify_rm_watch(events_.get(), watched.first);
    return inside;
  });
}

void Watcher::advance() {
  std::string_view bytes = events_.read().value_or("");
  try {
    while (bytes.size() >= sizeof(inotify_event)) {
      const auto& event = *reinterpret_cast<const inotify_event*>(bytes.data());
      on_event(event, event.len == 0 ? "" : event.name);
      bytes.remove_prefix(sizeof event + event.len);
    }
  } catch (const Error& error) {
    failure_ = to_failure(error);
    events_.close();
  }
}

void Watcher::on_event(const inotify_event& event, const std::string& item) {
  if ((event.mask & IN_Q_OVERFLOW) != 0) refuse_lost_changes();
  if ((event.mask & IN_IGNORED) != 0) folders_.erase(event.wd);
  const auto folder = folders_.find(event.wd);
  const auto kind = kind_of_change(event.mask);
  if (folder == folders_.end() || !kind) return;
  if (item.empty()) {
    // What happens to any other folder, its parent reports.
    if (folder->second.empty()) record(*kind, ".");
    return;
  }
  const std::string name = join_path(folder->second, item);
  record(*kind, name);
  if (!recursive_ || (event.mask & IN_ISDIR) == 0) return;
  if (kind == wire::ChangeKind::rename) forget_tree(name);
  if (kind == wire::ChangeKind::create) watch_tree(name, (event.mask & IN_CREATE) != 0);
}

void Watcher::record(wire::ChangeKind kind, const std::string& name) {
  if (!changes_.empty() && changes_.back().first == kind && changes_.back().second == name) return;
  if (changes_.size() >= kMaxUnreadChanges) refuse_lost_changes();
  changes_.emplace_back(kind, name);
}

void Watcher::send_changes(Channel& channel) {
  if (changes_.empty()) {
    if (failure_) throw wire::Refusal(failure_->problem, failure_->message);
    return;
  }
  const Accounts accounts = with_entries_ ? Accounts::read() : Accounts("", "");
  for (auto& [kind, name] : std::exchange(changes_, {})) {
    const bool described = with_entries_ && kind != wire::ChangeKind::remove && kind != wire::ChangeKind::rename;
    channel.reply(wire::Change{kind, name, described ? describe(join_path(root_, name), accounts) : std::nullopt});
  }
}

std::unique_ptr<Task> WatcherTable::watch(Channel& channel, const wire::WatchFolder& request) {
  if (request.name.empty()) return std::make_unique<Watching>(loop_, channel, request);
  polled_.try_emplace(request.name, loop_, request);
  return nullptr;
}

void WatcherTable::poll(Channel& channel, const std::string& name) { find(name).send_changes(channel); }

void WatcherTable::remove(const std::string& name) {
  find(name);
  polled_.erase(name);
}

void WatcherTable::advance() {
  for (auto& [name, watcher] : polled_) watcher.advance();
}

Watcher& WatcherTable::find(const std::string& name) {
  const auto found = polled_.find(name);
  if (found == polled_.end()) throw wire::Refusal(wire::Problem::not_found, "watcher with id " + name + " not found");
  return found->second;
}

}  // namespace tercet::sandbox::agent
