#pragma once

#include <memory>
#include <optional>
#include <string>

#include "loop/catalog.h"
#include "loop/journal.h"
#include "tools/sandbox_tools.h"

namespace tercet::agent {

// What a run shares with those that it delegates to.
struct Hierarchy {
  RunOptions options;
  SandboxTools* sandbox = nullptr;
};

// Drives one run until it ends or must stop. A tool step is two commits:
//
//   decide ─> commit(decided, calling) ─> call ─> commit(result, snapshot, outbox rows)
//
// A crash before the first loses only thought. A crash between the two leaves the call in doubt.
class Runner {
 public:
  // `start` is used if the run does not exist yet.
  Runner(Deployment& deployment, Hierarchy& hierarchy, const std::string& run, const std::string& caller,
         Started start);

  RunReport drive();

 private:
  // A call's outcome, as the log wants it.
  struct Called {
    ToolResult result;
    std::string snapshot;
    std::string fallback;
  };

  void open();
  void begin();
  void advance();
  void decide();
  void finish_pending_call();
  void make_call(const ToolCall& call, const Catalog::Found& tool);
  bool settle(const ToolCall& call);
  void record_result(const Returned& result);
  void await_link(const std::string& link, Deadline give_up) const;
  void await_missing_tools(Deadline give_up);

  Called dispatch(const ToolCall& call, const Catalog::Found& tool);
  Called delegate(const ToolCall& call);
  ToolResult call_local(const ToolCall& call) const;
  ToolResult read_result(const ToolCall& call) const;
  ToolResult send_update(const ToolCall& call);

  Catalog catalog() const;
  std::string key_for(const std::string& what) const;
  const RunState& state() const { return journal_.state(); }

  Deployment& deployment_;
  Hierarchy& hierarchy_;
  Started start_;
  Journal journal_;
  const AgentConfig& agent_;
  std::optional<Catalog> catalog_;  // as the pending calls were decided with
};

}  // namespace tercet::agent
