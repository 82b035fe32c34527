#pragma once

#include <string>
#include <vector>

#include "cli/client.h"
#include "common/signal_watcher.h"
#include "manager/sandbox_info.h"

namespace tercet::sandbox {

struct RemoteCommand {
  std::vector<std::string> arguments;  // started directly, without a shell
  Labels environment{};
  std::string folder{};
  std::string user{};
  bool terminal = false;
};

// Runs it as if it were local: input, output and signals pass through. Returns its exit status, or as a shell does:
// 128 + N after signal N, 127 if there is no such program. With `json`, its output is printed as one object at the end.
int run_attached(const GuestAccess& guest, const RemoteCommand& command, SignalWatcher& signals, bool json);

// Throws, with what it printed, unless it succeeds.
void run_quietly(Client& client, const GuestAccess& guest, const std::vector<std::string>& arguments);

}  // namespace tercet::sandbox
