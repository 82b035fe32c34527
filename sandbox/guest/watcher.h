#pragma once

#include <sys/inotify.h>

#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "guest/channel.h"
#include "guest/loop.h"
#include "protocol/messages.h"

namespace tercet::sandbox::agent {

// Collects the changes in one folder.
class Watcher {
 public:
  Watcher(Loop& loop, const wire::WatchFolder& request);

  void advance();
  bool has_news() const { return !changes_.empty() || failure_; }
  // Once changes were lost, this throws after those that were not.
  void send_changes(Channel& channel);

 private:
  void watch_tree(const std::string& top, bool is_new);
  void forget_tree(const std::string& top);
  void on_event(const inotify_event& event, const std::string& item);
  void record(wire::ChangeKind kind, const std::string& name);

  std::string root_;
  bool recursive_;
  bool with_entries_;
  Watched events_;
  std::map<int, std::string> folders_;  // by watch, relative to the root
  std::vector<std::pair<wire::ChangeKind, std::string>> changes_;
  std::optional<wire::Failure> failure_;
};

// Watchers that stream their changes, and those that keep them until they are polled.
class WatcherTable {
 public:
  explicit WatcherTable(Loop& loop) : loop_(loop) {}

  std::unique_ptr<Task> watch(Channel& channel, const wire::WatchFolder& request);
  void poll(Channel& channel, const std::string& name);
  void remove(const std::string& name);
  void advance();

 private:
  Watcher& find(const std::string& name);

  Loop& loop_;
  std::map<std::string, Watcher> polled_;
};

}  // namespace tercet::sandbox::agent
