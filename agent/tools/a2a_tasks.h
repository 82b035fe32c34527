#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "common/json.h"
#include "loop/types.h"
#include "memory/store.h"

namespace tercet::agent {

// The agent behind an A2A server. A task's id is its run's.
struct ServedAgent {
  std::string name;
  std::string description;
  std::function<RunReport(const std::string& task, const RunOptions&)> run;  // starts the run, or resumes it
  std::function<RunReport(const std::string& run)> report;
};

// Tasks that were accepted, and the threads that run them. A task is stored before it is acknowledged, and one that
// is unfinished when the process ends is taken up by the next.
class A2aTasks {
 public:
  A2aTasks(ServedAgent agent, Store& store, int workers);
  ~A2aTasks();

  // Returns the task's id. The same message again gives the same task.
  std::string accept(const Json& message, const std::string& text);
  void cancel(const std::string& id);

  bool exists(const std::string& id) const;
  Json describe(const std::string& id) const;  // as an A2A Task
  // The time of the last change and the id, newest first. An empty context stands for all.
  std::vector<std::pair<std::string, std::string>> list(const std::string& context) const;
  void await_change(std::chrono::milliseconds longest) const;

  const ServedAgent& agent() const { return agent_; }

 private:
  Json note_of(const std::string& id) const;
  void amend(const std::string& id, const char* field, const Json& value);
  std::string changed_at(const std::string& id, const Json& note) const;
  std::string with_conversation(const Json& earlier, const std::string& text) const;
  void work(const std::stop_token& closing);
  bool perform(const std::string& id, const std::stop_token& stop);

  ServedAgent agent_;
  Store& store_;
  mutable std::mutex mutex_;
  mutable std::condition_variable_any changed_;
  std::deque<std::string> queue_;
  std::map<std::string, std::stop_source> running_;
  std::vector<std::jthread> workers_;
};

}  // namespace tercet::agent
