#pragma once

#include <deque>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "loop/events.h"
#include "loop/loop_detector.h"
#include "loop/working_memory.h"

namespace tercet::agent {

struct FinishedCall {
  std::string tool;
  bool failed = false;
  std::string content;
  std::string fallback;
};

struct Plan {
  std::vector<std::string> items;
  std::size_t done = 0;
  int revisions = 0;
  bool setback = false;  // the last item ended on a failed call

  bool has_work() const { return done < items.size(); }
  std::string text() const;
};

// All that a run knows. It is a function of the run's records alone, so a resumed run has what an unbroken one would.
struct RunState {
  explicit RunState(std::int64_t context_tokens) : memory(context_tokens) {}

  void apply(const Event& event, Spent used);

  Started start;
  Configured configuration;
  RunStatus status = RunStatus::running;
  std::string reason;
  Answered answer;

  std::int64_t step = 0;
  std::int64_t records = 0;
  Spent spent;

  std::deque<ToolCall> pending;  // decided, and without a result
  bool calling = false;          // the first of them may have been made
  std::string snapshot;

  WorkingMemory memory;
  std::string later_instructions;
  std::optional<Plan> plan;
  std::optional<FinishedCall> last_call;  // since the last thing that the user said
  std::optional<std::string> last_good_result;
  std::set<std::string> tools_that_worked;
  LoopDetector history;
  bool follows_user = false;  // a fork's message awaits its reply
};

// Whether the event opens a step.
bool begins_step(const Event& event);

}  // namespace tercet::agent
