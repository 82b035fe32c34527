#include "tools/sandbox_tools.h"

#include <optional>

#include "tools/json_fields.h"
#include "tools/sandbox_client.h"

namespace tercet::agent {
namespace {

// A call that brings its machine down this often is the cause, and would do so for ever.
constexpr int kCrashesOfOneCall = 3;

std::string schema_of_strings(std::initializer_list<const char*> names) {
  Json schema = {{"type", "object"}, {"required", Json::array()}};
  for (const char* name : names) {
    schema["properties"][name] = {{"type", "string"}};
    schema["required"].push_back(name);
  }
  return dump_json(schema);
}

}  // namespace

struct SandboxTools::State {
  SandboxConfig config;
  SandboxClient client;
  Links& links;
  std::string owner;
  std::optional<Machine> machine{};
  std::string paused_at{};  // the snapshot that `machine` is known to equal; empty if none
  std::string crashing_call{};
  int crashes = 0;

  Machine wake(const std::string& snapshot, const std::stop_token& stop) {
    const bool in_step = !snapshot.empty() && std::exchange(paused_at, "") == snapshot;
    const std::optional<Machine> asleep = std::exchange(machine, std::nullopt);
    if (in_step && asleep && client.resume(*asleep, stop)) return machine.emplace(*asleep);
    paused_at.clear();
    client.kill_all(owner, Clock::now() + std::chrono::minutes(1));
    return machine.emplace(client.create(snapshot.empty() ? config.template_name : snapshot, owner, stop));
  }

  ToolResult perform(const Machine& awake, const ToolCall& call, const std::stop_token& stop) {
    const Json arguments = json_or_null(call.arguments);
    if (call.name == "shell") return client.run(awake, text_of(arguments, "command"), stop);
    if (call.name == "read_file") return client.read_file(awake, text_of(arguments, "path"), stop);
    if (call.name == "write_file")
      return client.write_file(awake, text_of(arguments, "path"), text_of(arguments, "content"), stop);
    return {Outcome::failed, "the sandbox has no tool named " + call.name};
  }

  // The step is safe in its snapshot by now, so a machine that will not pause is just not used again.
  void put_to_sleep(const Machine& awake, const std::string& snapshot) {
    try {
      client.pause(awake);
      paused_at = snapshot;
    } catch (const Error&) {
      discard();
    }
  }

  void discard() noexcept {
    try {
      client.kill_all(owner, Clock::now() + std::chrono::seconds(5));
      machine.reset();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the run's next call kills it
    }
  }

  bool keeps_crashing(const ToolCall& call) {
    try {
      if (!machine) return false;
      client.survives(*machine);  // it may not know of the crash yet; that it answers rules out the link
    } catch (const Error&) {
      return false;
    }
    crashes = std::exchange(crashing_call, call.id) == call.id ? crashes + 1 : 1;
    return crashes >= kCrashesOfOneCall;
  }
};

SandboxTools::SandboxTools(const SandboxConfig& config, const NetworkPolicy& network, Links& links, std::string owner)
    : state_(new State{config, SandboxClient(config, network), links, std::move(owner)}) {}

SandboxTools::~SandboxTools() {
  // A process that was killed may have left a machine, even if this one made none.
  if (state_->machine || state_->links.due(kSandboxLink)) state_->discard();
}

std::vector<ToolDescription> SandboxTools::describe(const SandboxConfig& config) {
  return {{"shell",
           std::string("Runs a bash command on a Linux machine, and gives its output. Files and background processes "
                       "last between calls; the folder and variables do not.") +
               (config.outbound ? "" : " The machine has no network."),
           schema_of_strings({"command"}), !config.outbound},
          {"read_file", "Reads a text file on the machine.", schema_of_strings({"path"}), true},
          {"write_file", "Writes a text file on the machine, replacing any that is there.",
           schema_of_strings({"path", "content"}), true}};
}

SandboxStep SandboxTools::call(const ToolCall& call, const std::string& snapshot, const std::stop_token& stop) {
  State& state = *state_;
  if (!state.links.due(kSandboxLink)) return {{Outcome::not_sent, state.links.cause(kSandboxLink)}};
  bool may_have_left = false;  // all else is undone by going back to the snapshot
  try {
    const Machine machine = state.wake(snapshot, stop);
    may_have_left = state.config.outbound && call.name == "shell";
    const SandboxStep step{state.perform(machine, call, stop), state.client.snapshot(machine)};
    state.put_to_sleep(machine, step.snapshot);
    state.links.succeeded(kSandboxLink);
    return step;
  } catch (const Error& error) {
    const bool hopeless =
        !may_have_left && error.fault() == Fault::unavailable && !stop.stop_requested() && state.keeps_crashing(call);
    if (state.machine) state.discard();
    if (hopeless)
      return {{Outcome::failed, "the machine crashed or hung, and is back where it was before this call"}, snapshot};
    if (!may_have_left && error.fault() != Fault::unavailable) throw;
    if (!stop.stop_requested()) state.links.failed(kSandboxLink, as_utf8(error.what()));
    return {{may_have_left ? Outcome::in_doubt : Outcome::not_sent, as_utf8(error.what())}};
  }
}

}  // namespace tercet::agent
