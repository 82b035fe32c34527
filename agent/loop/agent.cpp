#include "tercet/agent.h"

#include <mutex>

#include "common/json.h"
#include "loop/history.h"
#include "loop/mending.h"
#include "loop/runtime.h"
#include "tools/schema.h"

namespace tercet::agent {

struct Agent::State {
  Runtime& runtime() {
    const std::scoped_lock lock(mutex);
    if (!started) started = std::make_unique<Runtime>(config, extensions);
    return *started;
  }

  Extensions& open_extensions() {
    if (started) throw Error(Fault::conflict, "tools and the model must be given before the first run");
    return extensions;
  }

  Config config;
  Extensions extensions;
  std::mutex mutex;
  std::unique_ptr<Runtime> started;
};

Agent::Agent(std::unique_ptr<State> state) : state_(std::move(state)) {}
Agent::Agent(Agent&& other) noexcept = default;
Agent& Agent::operator=(Agent&& other) noexcept = default;
Agent::~Agent() = default;

Agent Agent::from_file(const std::filesystem::path& configuration) {
  return Agent(std::make_unique<State>(load_config(configuration)));
}

Agent Agent::from_toml(std::string_view configuration, const std::filesystem::path& folder) {
  return Agent(std::make_unique<State>(parse_config(configuration, folder, "the configuration")));
}

void Agent::add_tool(ToolDescription description, ToolFunction function) {
  if (description.name.empty() || !function) throw Error(Fault::invalid, "a tool needs a name and a function");
  if (description.schema.empty()) description.schema = R"({"type":"object"})";
  if (!is_json_object(description.schema)) {
    throw Error(Fault::invalid, "the schema of the tool " + description.name + " is not a JSON object");
  }
  argument_problems(description.schema, "{}");  // throws if the schema cannot be used
  state_->open_extensions().tools.push_back({std::move(description), std::move(function)});
}

void Agent::set_model(ModelFunction function) { state_->open_extensions().model = std::move(function); }

RunReport Agent::run(const std::string& task, const RunOptions& options) {
  return state_->runtime().run(task, options);
}

RunReport Agent::resume(const std::string& run, const RunOptions& options) {
  return state_->runtime().resume(run, options);
}

std::string Agent::fork(const std::string& run, std::int64_t step, const std::string& message) {
  Store& store = state_->runtime().store();
  return fork_run(store, choose_run(store, run).id, step, message);
}

}  // namespace tercet::agent
