#include "loop/config.h"

#include <algorithm>
#include <cstdlib>
#include <sstream>

#include "common/error.h"
#include "common/fd.h"
#include "link/boundary.h"
#include "loop/config_agents.h"
#include "loop/toml_section.h"
#include "memory/decoding.h"

namespace tercet::agent {
namespace {

constexpr std::size_t kMaxConfigBytes = 4 << 20;
constexpr double kShortestTimeout = 0.001;

// People paste a server's address, its /v1, or the whole route.
std::string api_root(std::string url, std::string_view route) {
  if (url.empty() || url.find('?') != std::string::npos) return url;
  while (url.ends_with('/')) url.pop_back();
  if (url.ends_with(route)) return url.substr(0, url.size() - route.size());
  return std::ranges::count(url, '/') == 2 ? url + "/v1" : url;
}

void required_url(TomlSection& section, std::string& url) {
  section.url("url", url);
  section.finish();  // first, since a misspelt key is the likeliest reason for a missing one
  if (url.empty()) section.refuse("url", "is missing");
}

ModelConfig read_model(TomlSection& section) {
  ModelConfig model;
  section.url("url", model.url);
  model.url = api_root(model.url, "/chat/completions");
  section.text("name", model.name);
  section.variable_name("api_key_env", model.api_key_env);
  section.texts("command", model.command);
  section.integer("context_tokens", model.context_tokens, 256, 100'000'000);
  model.reply_tokens = std::min(model.reply_tokens, model.context_tokens / 4);
  section.integer("reply_tokens", model.reply_tokens, 1, model.context_tokens - 128);
  section.number("temperature", model.temperature, 0, 2);
  section.flag("stream", model.stream);
  section.flag("constrained", model.constrained);
  section.seconds("timeout", model.timeout, kShortestTimeout);
  section.finish();
  return model;
}

EmbedderConfig read_embedder(TomlSection& section) {
  EmbedderConfig embedder;
  section.path("path", embedder.path);
  section.path("runtime", embedder.runtime);
  section.url("url", embedder.url);
  embedder.url = api_root(embedder.url, "/embeddings");
  section.text("name", embedder.name);
  section.variable_name("api_key_env", embedder.api_key_env);
  section.finish();
  if (embedder.path.empty() == embedder.url.empty()) section.refuse("path", "or url must be given, and not both");
  return embedder;
}

McpConfig read_mcp(TomlSection& section, const Config& config) {
  McpConfig mcp{.name = "mcp" + std::to_string(config.mcp.size() + 1), .folder = config.folder};
  section.text("name", mcp.name);
  section.texts("command", mcp.command);
  const toml::node* command = section.find("command");
  if (section.find("args") == nullptr && command != nullptr && command->is_string()) {
    mcp.command.insert(mcp.command.begin(), {"/bin/sh", "-c"});
  }
  section.texts("args", mcp.command);
  section.url("url", mcp.url);
  section.path("folder", mcp.folder);
  section.variables("env", mcp.environment);
  section.flag("inherit_env", mcp.inherit_environment);
  section.variable_name("api_key_env", mcp.api_key_env);
  section.texts("idempotent", mcp.idempotent);
  section.seconds("timeout", mcp.timeout, kShortestTimeout);
  section.finish();
  check_name(section, "name", mcp.name);
  if (mcp.command.empty() == mcp.url.empty()) section.refuse("command", "or url must be given, and not both");
  if (std::ranges::count(config.mcp, mcp.name, &McpConfig::name) > 0) section.refuse("name", "is used twice");
  return mcp;
}

A2aConfig read_a2a(TomlSection& section, const Config& config) {
  A2aConfig a2a;
  section.text("name", a2a.name);
  section.variable_name("api_key_env", a2a.api_key_env);
  section.flag("idempotent", a2a.idempotent);
  section.seconds("timeout", a2a.timeout, kShortestTimeout);
  required_url(section, a2a.url);
  check_name(section, "name", a2a.name);
  if (std::ranges::count(config.a2a, a2a.name, &A2aConfig::name) > 0) section.refuse("name", "is used twice");
  return a2a;
}

SandboxConfig read_sandbox(TomlSection& section) {
  SandboxConfig sandbox;
  section.variable_name("api_key_env", sandbox.api_key_env);
  section.text("template", sandbox.template_name);
  section.flag("outbound", sandbox.outbound);
  section.seconds("timeout", sandbox.timeout, kShortestTimeout);
  required_url(section, sandbox.url);
  return sandbox;
}

LinkConfig read_link(TomlSection& section) {
  LinkConfig link;
  section.integer("failures_to_offline", link.failures_to_offline, 1, 1000);
  section.integer("successes_to_online", link.successes_to_online, 1, 1000);
  section.seconds("debounce", link.debounce);
  section.seconds("first_backoff", link.first_backoff, kShortestTimeout);
  section.seconds("longest_backoff", link.longest_backoff, kShortestTimeout);
  section.seconds("patience", link.patience);
  section.flag("skip_unreachable_tools", link.skip_unreachable_tools);
  section.finish();
  link.first_backoff = std::min(link.first_backoff, link.longest_backoff);
  return link;
}

OutboxConfig read_outbox(TomlSection& section) {
  OutboxConfig outbox;
  section.variable_name("api_key_env", outbox.api_key_env);
  section.seconds("linger", outbox.linger);
  section.flag("tool", outbox.tool);
  required_url(section, outbox.url);
  return outbox;
}

BoundaryConfig read_boundary(TomlSection& section) {
  BoundaryConfig boundary;
  section.texts("allow", boundary.allow);
  section.path("ca_file", boundary.ca_file);
  section.finish();
  try {
    const Boundary parsed(boundary.allow);
  } catch (const Error& error) {
    section.refuse("allow", std::string("is wrong: ") + error.what());
  }
  return boundary;
}

void read_file_sections(TomlSection& file, Config& config) {
  std::int64_t version = 1;
  file.integer("version", version, 1);
  if (version > 1) file.refuse("version", "is " + std::to_string(version) + ", and this release reads version 1");
  file.path("state", config.state);
  if (auto section = file.section("boundary")) config.boundary = read_boundary(*section);
  auto model = file.section("model");
  config.models.push_back(model ? read_model(*model) : ModelConfig{});
  for (TomlSection& section : file.sections("fallback_model")) {
    config.models.push_back(read_model(section));
    if (config.models.back().url.empty()) section.refuse("url", "is missing");
  }
  if (auto section = file.section("embedder")) config.memory.embedder = read_embedder(*section);
  if (auto section = file.section("memory")) {
    section->integer("recall", config.memory.recall, 0, 100);
    section->flag("tools", config.memory.tools);
    section->finish();
  }
  for (TomlSection& section : file.sections("mcp")) config.mcp.push_back(read_mcp(section, config));
  for (TomlSection& section : file.sections("a2a")) config.a2a.push_back(read_a2a(section, config));
  if (auto section = file.section("sandbox")) config.sandbox = read_sandbox(*section);
  if (auto section = file.section("link")) config.link = read_link(*section);
  if (auto section = file.section("outbox")) config.outbox = read_outbox(*section);
  config.agents = read_agents(file);
  file.finish();
}

template <class Container>
Container& entry_of(toml::table& table, std::string_view key) {
  auto* entry = table.emplace<Container>(key).first->second.template as<Container>();
  if (entry == nullptr)
    throw Error(Fault::invalid, "the flags cannot add to " + std::string(key) + " as it is written");
  return *entry;
}

void add_once(toml::table& table, std::string_view key, const std::string& value) {
  if (const auto single = table[key].value<std::string>()) table.insert_or_assign(key, toml::array{*single});
  auto& values = entry_of<toml::array>(table, key);
  const auto same = [&value](const toml::node& other) { return other.value<std::string>() == value; };
  if (std::ranges::none_of(values, same)) values.push_back(value);
}

// Flags become settings, so that a run's stored configuration is all that `resume` needs.
void apply_flags(const ConfigFlags& flags, const std::filesystem::path& folder, toml::table& file) {
  const auto set = [&file](std::string_view section, std::string_view key, const auto& value) {
    entry_of<toml::table>(file, section).insert_or_assign(key, value);
  };
  if (!flags.model_url.empty()) set("model", "url", flags.model_url);
  if (!flags.model_name.empty()) set("model", "name", flags.model_name);
  if (!flags.api_key_env.empty()) set("model", "api_key_env", flags.api_key_env);
  if (flags.context_tokens) set("model", "context_tokens", *flags.context_tokens);
  if (flags.steps) set("budget", "steps", *flags.steps);
  if (!flags.strategy.empty()) set("agent", "strategy", flags.strategy);
  if (const auto& embedder = flags.embedder) {
    for (const auto& [key, value] : std::map<std::string, std::string>{{"path", embedder->path},
                                                                       {"runtime", embedder->runtime},
                                                                       {"url", embedder->url},
                                                                       {"name", embedder->name},
                                                                       {"api_key_env", embedder->api_key_env}}) {
      if (!value.empty()) set("embedder", key, value);
    }
  }
  for (const std::string& host : flags.allow) add_once(entry_of<toml::table>(file, "boundary"), "allow", host);
  for (const std::string& server : flags.mcp) {
    auto& servers = entry_of<toml::array>(file, "mcp");
    const char* key = is_http_url(server) ? "url" : "command";
    const auto same = [&](const toml::node& other) { return other.at_path(key) == server; };
    if (std::ranges::any_of(servers, same)) continue;
    toml::table added{{key, server}};
    if (!is_http_url(server)) {
      added.insert("inherit_env", true);
      std::error_code gone;
      if (!std::filesystem::equivalent(folder, ".", gone))
        added.insert("folder", std::filesystem::current_path().string());
    }
    servers.push_back(std::move(added));
  }
  for (const std::string& tool : flags.idempotent) {
    auto& servers = entry_of<toml::array>(file, "mcp");
    if (servers.size() != 1 || !servers[0].is_table()) {
      throw Error(Fault::invalid, "--idempotent needs exactly one MCP server; for several, use a configuration file");
    }
    add_once(*servers[0].as_table(), "idempotent", tool);
  }
}

toml::table parse_toml(std::string_view text, const std::string& origin) {
  try {
    return toml::parse(text);
  } catch (const toml::parse_error& error) {
    throw Error(Fault::invalid,
                origin + ":" + std::to_string(error.source().begin.line) + ": " + std::string(error.description()));
  }
}

}  // namespace

bool is_http_url(std::string_view text) { return text.starts_with("http://") || text.starts_with("https://"); }

Config parse_config(std::string_view toml, const std::filesystem::path& folder, const std::string& origin,
                    const ConfigFlags& flags) {
  Config config{.source = std::string(toml), .folder = std::filesystem::absolute(folder).lexically_normal()};
  toml::table table = parse_toml(toml, origin);
  if (flags != ConfigFlags{}) {
    apply_flags(flags, config.folder, table);
    std::ostringstream written;
    written << table;
    config.source = written.str();
  }
  TomlSection file(table, "", origin, config.folder);
  read_file_sections(file, config);
  if (config.state.empty()) config.state = default_state_folder();
  return config;
}

Config load_config(const std::filesystem::path& file, const ConfigFlags& flags) {
  std::error_code unreadable;  // read_file says why
  if (std::filesystem::is_directory(file, unreadable)) {
    throw Error(Fault::invalid, file.string() + " is a folder, not a TOML file");
  }
  if (std::filesystem::file_size(file, unreadable) > kMaxConfigBytes && !unreadable) {
    throw Error(Fault::invalid, file.string() + " is larger than 4 MiB, which no configuration is");
  }
  const auto decoded = decode_text(read_file(file));
  if (!decoded) throw Error(Fault::invalid, file.string() + " is not text");
  if (!decoded->guess.empty()) throw Error(Fault::invalid, file.string() + " is not UTF-8, as TOML must be");
  return parse_config(decoded->text, std::filesystem::absolute(file).parent_path(), file.string(), flags);
}

std::filesystem::path default_state_folder() {
  for (const auto& [variable, below] :
       {std::pair{"TERCET_AGENT_STATE", ""}, std::pair{"XDG_STATE_HOME", "/tercet/agent"},
        std::pair{"HOME", "/.local/state/tercet/agent"}}) {
    const char* value = secure_getenv(variable);
    if (value != nullptr && *value != '\0') return std::filesystem::absolute(std::string(value) + below);
  }
  return std::filesystem::absolute(".tercet-agent");
}

}  // namespace tercet::agent
