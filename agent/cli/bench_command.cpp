// What `tercet bench agent` times: the real loop, with a model and a tool that answer at once.
#include <CLI/CLI.hpp>
#include <iostream>
#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "common/error.h"
#include "common/json.h"
#include "loop/runtime.h"

namespace tercet::agent {
namespace {

struct TimedSteps {
  std::filesystem::path state;
  std::int64_t steps = 0;
};

// A step lasts from one question to the model until the next.
void time_steps(const TimedSteps& wanted) {
  std::vector<std::int64_t> nanoseconds;
  std::vector<std::int64_t> commits;
  std::int64_t calls = 0;
  const Store* store = nullptr;

  Extensions instant;
  instant.model = [&](const ModelRequest&) -> ModelReply {
    nanoseconds.push_back(std::chrono::nanoseconds(Clock::now().time_since_epoch()).count());
    commits.push_back(store->durable_commits());
    if (calls == wanted.steps) return {.content = "done"};
    return {.calls = {{.name = "read_sensor", .arguments = R"({"sensor":)" + std::to_string(calls) + "}"}}};
  };
  instant.tools.push_back(
      {{"read_sensor", "Reads a sensor.",
        R"({"type":"object","properties":{"sensor":{"type":"integer"}},"required":["sensor"]})"},
       [&](const ToolCall&) { return ToolResult{.content = std::to_string(calls++) + std::string(200, 'x')}; }});

  Config config = parse_config("", ".", "the benchmark", {.steps = wanted.steps + 1});
  config.state = std::filesystem::absolute(wanted.state);
  Runtime runtime(std::move(config), std::move(instant));
  store = &runtime.store();
  const RunReport report = runtime.run("Read every sensor.");
  if (report.status != RunStatus::done || calls != wanted.steps)
    throw Error(Fault::internal, "the timed run did not finish: " + report.reason);
  std::cout << dump_json({{"nanoseconds", nanoseconds}, {"commits", commits.back() - commits.front()}}) << '\n';
}

}  // namespace

void add_bench_command(CLI::App& program) {
  const auto wanted = std::make_shared<TimedSteps>();
  CLI::App& command = *program.add_subcommand("time-steps")->group("");  // hidden, and not a promise
  command.add_option("state", wanted->state)->required();
  command.add_option("steps", wanted->steps)->required()->check(CLI::PositiveNumber);
  command.callback([wanted] { time_steps(*wanted); });
}

}  // namespace tercet::agent
