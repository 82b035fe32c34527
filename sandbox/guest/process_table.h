#pragma once

#include <list>
#include <memory>

#include "guest/channel.h"
#include "guest/loop.h"
#include "guest/process.h"
#include "protocol/messages.h"

namespace tercet::sandbox::agent {

// Every command that the host has started, whichever attachment it came from. As init, it also reaps orphans.
class ProcessTable {
 public:
  explicit ProcessTable(Loop& loop);

  std::unique_ptr<Task> start(Channel& channel, wire::StartProcess request);
  std::unique_ptr<Task> connect(Channel& channel, const wire::Selector& selector);
  std::unique_ptr<Task> feed(Channel& channel, const wire::FeedProcess& request);
  void list(Channel& channel) const;
  const std::shared_ptr<Process>& running(const wire::Selector& selector) const;

  void advance();

 private:
  using Processes = std::list<std::shared_ptr<Process>>;  // newest first

  void reap();
  void remember(const std::shared_ptr<Process>& process);

  Loop& loop_;
  Watched child_signals_;
  Processes active_;
  Processes ended_;     // can still be collected
  Processes draining_;  // ended too, but a descendant holds their output
};

}  // namespace tercet::sandbox::agent
