#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <stop_token>
#include <string>
#include <vector>

#include "link/link_state.h"

namespace tercet::agent {

class Store;

struct LinkReport {
  std::string name;
  LinkState state = LinkState::online;
  std::string since;  // RFC 3339
  std::string cause;  // the latest failure, unless it is online
};

std::string link_remark(const LinkReport& link);  // "link model is offline: CAUSE"

// Every link of a process, by name. Each change of state is noted in the store. Threads may share it.
class Links {
 public:
  using Observer = std::function<void(const LinkReport&)>;

  Links(const LinkConfig& config, Store& store, Observer on_change = {});

  void succeeded(const std::string& name);
  void failed(const std::string& name, const std::string& cause);

  LinkState state(const std::string& name) const;
  std::string cause(const std::string& name) const;  // of the latest failure
  Deadline next_attempt(const std::string& name) const;
  bool due(const std::string& name) const { return next_attempt(name) <= Clock::now(); }
  // Waits out the backoff. False at once if that would pass the deadline, and false when stopped.
  bool wait_until_due(const std::string& name, Deadline deadline, const std::stop_token& stop = {}) const;

 private:
  struct Link {
    LinkMonitor monitor;
    std::string cause{};
  };

  void record(const std::string& name, const std::string* failure);

  LinkConfig config_;
  Store& store_;
  Observer on_change_;
  mutable std::mutex mutex_;
  std::map<std::string, Link> links_;
};

// As any process last noted them.
std::vector<LinkReport> stored_links(const Store& store);

// False if it was stopped.
bool sleep_until(Deadline deadline, const std::stop_token& stop);

}  // namespace tercet::agent
