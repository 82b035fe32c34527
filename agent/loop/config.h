#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// A configuration file, checked, with its paths made absolute. Secrets stay in the environment: each `*_env` names a
// variable, so that a configuration can be stored with its run.
namespace tercet::agent {

using Milliseconds = std::chrono::milliseconds;

struct BoundaryConfig {
  std::vector<std::string> allow;  // HOST, HOST:PORT, *.DOMAIN or a CIDR range; loopback is always inside
  std::filesystem::path ca_file;
};

struct ModelConfig {
  std::string url;  // up to and including /v1
  std::string name;
  std::string api_key_env;
  std::vector<std::string> command;  // starts the server if nothing answers at `url`
  std::filesystem::path folder;      // where `command` runs
  std::int64_t context_tokens = 8192;
  std::int64_t reply_tokens = 1024;
  double temperature = 0;
  bool stream = true;
  bool constrained = false;  // ask for calls as JSON under a schema, for models that have no tool calling of their own
  Milliseconds timeout{300'000};
};

struct EmbedderConfig {
  std::filesystem::path path;     // a local model's folder
  std::filesystem::path runtime;  // ONNX Runtime's library, if it is in no usual place
  std::string url;                // or an OpenAI-compatible server
  std::string name;
  std::string api_key_env;

  bool operator==(const EmbedderConfig&) const = default;
};

struct MemoryConfig {
  std::optional<EmbedderConfig> embedder;
  std::int64_t recall = 3;  // memories put before the model with each task
  bool tools = true;        // offer the model `remember` and `recall`
};

struct McpConfig {
  std::string name;
  std::vector<std::string> command;  // stdio
  std::string url;                   // or streamable HTTP
  std::filesystem::path folder;
  std::map<std::string, std::string> environment;
  bool inherit_environment = false;  // all of the agent's, as a command typed in a shell would
  std::string api_key_env;
  std::vector<std::string> idempotent;  // names of tools, or "*"
  Milliseconds timeout{120'000};
};

struct A2aConfig {
  std::string name;
  std::string url;
  std::string api_key_env;
  bool idempotent = false;
  Milliseconds timeout{600'000};
};

struct SandboxConfig {
  std::string url;
  std::string api_key_env = "E2B_API_KEY";
  std::string template_name = "base";
  bool outbound = false;
  Milliseconds timeout{120'000};  // of one command
};

struct LinkConfig {
  std::int64_t failures_to_offline = 3;
  std::int64_t successes_to_online = 2;
  Milliseconds debounce{1000};
  Milliseconds first_backoff{250};
  Milliseconds longest_backoff{30'000};
  Milliseconds patience{60'000};        // how long a run waits for a link that it cannot do without
  bool skip_unreachable_tools = false;  // tell the model, instead of waiting
};

struct OutboxConfig {
  std::string url;
  std::string api_key_env;
  Milliseconds linger{5000};  // how long a finished run goes on sending
  bool tool = false;          // offer the model `send_update`
};

struct Budget {
  std::int64_t steps = 250;
  std::int64_t tokens = 0;  // 0 is no limit
  Milliseconds time{0};
};

// Decides a step without the model. Conditions are regular expressions; their groups fill $1 or ${name} in the action.
struct Rule {
  std::string name;
  std::string task;     // matches the task
  std::string after;    // the tool that was called last; empty for a rule that opens the run
  std::string result;   // matches that tool's result
  bool failed = false;  // that tool's call failed
  std::string call;     // either call this tool
  std::string arguments = "{}";
  std::optional<std::string> answer;  // or finish
};

// Narrows the model's choice for the tasks that match.
struct Policy {
  std::string name;
  std::string task;
  std::vector<std::string> tools;
  bool require = true;  // an answer before any of these was called is not trusted
};

struct Help {
  bool enabled = true;
  std::int64_t repairs = 2;  // of one step
  std::int64_t repeats = 3;  // so many equal calls with equal results are a loop
  std::string answer_pattern;
  bool grounded = false;                // an answer's numbers must come from the task or from a tool
  std::optional<std::string> fallback;  // the answer when none can be trusted; ${result} is the last good result
  std::vector<Rule> rules;
  std::vector<Policy> policies;
};

enum class Strategy : std::uint8_t { react, plan, router };

struct AgentConfig {
  std::string name = "main";
  std::string description;
  std::string instructions;
  Strategy strategy = Strategy::react;
  std::optional<std::vector<std::string>> tools;  // unset for all
  std::vector<std::string> delegates;
  Budget budget;
  Help help;
};

struct Config {
  std::filesystem::path state;
  BoundaryConfig boundary;
  std::vector<ModelConfig> models;  // the main one, then those that stand in while its link is down
  MemoryConfig memory;
  std::vector<McpConfig> mcp;
  std::vector<A2aConfig> a2a;
  std::optional<SandboxConfig> sandbox;
  LinkConfig link;
  std::optional<OutboxConfig> outbox;
  std::vector<AgentConfig> agents;  // the first takes the task

  std::string source;            // the TOML that it was read from
  std::filesystem::path folder;  // what its relative paths start from
};

// What a command line adds to a configuration, or is all of one.
struct ConfigFlags {
  std::string model_url;
  std::string model_name;
  std::string api_key_env;
  std::vector<std::string> mcp;  // shell commands or URLs
  std::vector<std::string> idempotent;
  std::vector<std::string> allow;
  std::string strategy;
  std::optional<std::int64_t> context_tokens;
  std::optional<std::int64_t> steps;
  std::optional<EmbedderConfig> embedder;

  bool operator==(const ConfigFlags&) const = default;
};

bool is_http_url(std::string_view text);

// `origin` names the text in messages.
Config parse_config(std::string_view toml, const std::filesystem::path& folder, const std::string& origin,
                    const ConfigFlags& flags = {});
Config load_config(const std::filesystem::path& file, const ConfigFlags& flags = {});

// $TERCET_AGENT_STATE, or tercet/agent in the user's state folder.
std::filesystem::path default_state_folder();

}  // namespace tercet::agent
