#include "loop/runtime.h"

#include "common/encoding.h"
#include "loop/history.h"
#include "loop/pattern.h"
#include "loop/runner.h"
#include "memory/decoding.h"

namespace tercet::agent {

Runtime::Runtime(Config config, Extensions extensions) : deployment_(std::move(config), std::move(extensions)) {}

RunReport Runtime::run(const std::string& task, const RunOptions& options) {
  // Shorter than the store allows, to leave room for delegates' ids.
  static const Pattern allowed("^(?:[A-Za-z0-9][A-Za-z0-9._:-]{0,79})?$");
  if (!allowed.search(options.id)) {
    throw Error(Fault::invalid,
                "a run's id is up to 80 letters, digits and . _ : -, and starts with a letter or digit");
  }
  if (trim_space(task).empty()) throw Error(Fault::invalid, "the task is empty");
  if (task.size() > kMaxTaskBytes) throw Error(Fault::invalid, "the task is longer than 16 MiB");
  return drive(options.id.empty() ? to_hex(random_bytes(6)) : options.id, valid_utf8(task), options);
}

RunReport Runtime::resume(const std::string& run, const RunOptions& options) {
  return drive(root_of(store(), choose_run(store(), run)).id, "", options);
}

RunReport Runtime::drive(const std::string& run, const std::string& task, const RunOptions& options) {
  Hierarchy hierarchy{options};
  Runner runner(deployment_, hierarchy, run, "", {.task = task, .agent = config().agents.front().name});
  // It kills the run's machines when it goes, so it must live only while the run is ours.
  std::optional<SandboxTools> sandbox;
  if (const auto& settings = deployment_.config.sandbox) {
    hierarchy.sandbox = &sandbox.emplace(*settings, deployment_.network, deployment_.links, store().id() + ":" + run);
  }
  return runner.drive();
}

RunReport Runtime::report(const std::string& run) const {
  return report_of(deployment_.store, run, replay(deployment_.store, run));
}

std::int64_t Runtime::flush_outbox() {
  const auto& outbox = deployment_.config.outbox;
  if (!outbox || deployment_.outbox->flush(Clock::now() + outbox->linger)) return 0;
  std::int64_t left = 0;
  for (const OutboxDepth& depth : store().outbox_depths()) left += depth.messages;
  return left;
}

}  // namespace tercet::agent
