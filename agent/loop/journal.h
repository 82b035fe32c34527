#pragma once

#include <optional>
#include <string>
#include <vector>

#include "link/outbox.h"
#include "loop/run_state.h"
#include "memory/store.h"

namespace tercet::agent {

// Writes one run's log, and keeps its state in step with it. Nobody hears of an event before it is committed.
class Journal {
 public:
  using Observer = std::function<void(const RunEvent&)>;

  // Takes up the run, or prepares to make it in the first commit. `outbox` may be null.
  Journal(Store& store, NewRun run, std::int64_t context_tokens, OutboxSender* outbox, Observer observer);

  const std::string& run() const { return run_.id; }
  const RunState& state() const { return state_; }
  bool has_failed() const { return failed_; }

  void spend(std::int64_t tokens) { tokens_ += tokens; }
  void add(const Event& event);
  void post(Priority priority, const std::string& key, std::string body);
  void commit(Sync sync = Sync::now);
  void notice(const std::string& text) const;

 private:
  void post_event(const Event& event, const Entry& entry);

  Store& store_;
  NewRun run_;
  std::optional<RunWriter> writer_;
  RunState state_;
  OutboxSender* outbox_;
  Observer observer_;

  Batch batch_;
  std::vector<RunEvent> unannounced_;
  std::int64_t log_step_ = 0;
  std::int64_t tokens_ = 0;
  Deadline accounted_until_ = Clock::now();
  bool failed_ = false;
};

}  // namespace tercet::agent
