#include "tools/toolbox.h"

#include <algorithm>
#include <mutex>
#include <set>

#include "common/sha256.h"
#include "memory/store.h"
#include "tools/json_fields.h"
#include "tools/sandbox_tools.h"
#include "tools/tool_source.h"

namespace tercet::agent {
namespace {

constexpr std::chrono::minutes kListLifetime{5};
constexpr std::size_t kMaxToolName = 64;

struct ListedTool {
  ToolDescription offered;  // under the name that the model sees
  std::string own_name;     // at its source
};

struct Shelf {
  std::string name;
  std::string link;
  std::string store_key;
  std::vector<std::string> idempotent;
  std::unique_ptr<ToolSource> source;
  std::vector<ListedTool> tools{};
  bool known = false;
  Deadline fresh_until{};
};

// Model servers take only these characters in a function's name.
std::string plain_name(std::string name) {
  const auto unusable = [](unsigned char letter) { return letter >= 0x80 || (isalnum(letter) == 0 && letter != '-'); };
  std::ranges::replace_if(name, unusable, '_');
  return name.substr(0, kMaxToolName);
}

std::set<std::string> built_in_names(const Config& config) {
  std::set<std::string> names;
  if (config.sandbox)
    for (const ToolDescription& tool : SandboxTools::describe(*config.sandbox)) names.insert(tool.name);
  if (config.memory.embedder && config.memory.tools) names.insert({"remember", "recall"});
  if (config.outbox && config.outbox->tool) names.insert("send_update");
  for (const AgentConfig& agent : config.agents) names.insert(agent.delegates.begin(), agent.delegates.end());
  return names;
}

// A list is remembered for the source that gave it, and not for whatever has its name later.
std::string list_key(const std::string& link, const Json& address) {
  return "tools/" + link + '/' + sha256_hex(dump_json(address)).substr(0, 16);
}

bool declares(const std::vector<std::string>& idempotent, const ListedTool& tool) {
  return std::ranges::any_of(idempotent, [&](const std::string& name) {
    return name == "*" || name == tool.own_name || name == tool.offered.name;
  });
}

}  // namespace

struct Toolbox::State {
  Links& links;
  Store& store;
  std::set<std::string> taken_names;  // never given up, so that a logged call cannot go to another tool
  std::vector<Shelf> shelves{};
  std::mutex listing{};  // held over the network, and before `mutex`
  mutable std::mutex mutex{};

  std::string take_name(const Shelf& shelf, const std::string& wanted, const std::string& own_name) {
    std::string name = plain_name(wanted);
    const std::string qualified = plain_name(shelf.name + '_' + own_name);
    for (int number = 1; !taken_names.insert(name).second; ++number)
      name = number == 1 ? qualified : qualified.substr(0, kMaxToolName - 8) + '_' + std::to_string(number);
    return name;
  }

  void recall(Shelf& shelf) {
    const Json note = json_or_null(store.get(shelf.store_key).value_or("null"));
    shelf.known = note.contains("tools");
    for (const Json& tool : list_of(note, "tools")) {
      const std::string own_name = text_of(tool, "own_name");
      const std::string name = take_name(shelf, text_of(tool, "name"), own_name);
      shelf.tools.push_back({{name, text_of(tool, "description"), text_of(tool, "schema")}, own_name});
    }
  }

  void restock(Shelf& shelf, const std::vector<ToolDescription>& listed) {
    const std::scoped_lock lock(mutex);
    std::vector<ListedTool> tools;
    Json note = Json::array();
    for (const ToolDescription& tool : listed) {
      const auto earlier = std::ranges::find(shelf.tools, tool.name, &ListedTool::own_name);
      const std::string name =
          earlier != shelf.tools.end() ? earlier->offered.name : take_name(shelf, tool.name, tool.name);
      tools.push_back({{name, tool.description, tool.schema}, tool.name});
      note.push_back(
          {{"name", name}, {"own_name", tool.name}, {"description", tool.description}, {"schema", tool.schema}});
    }
    shelf.tools = std::move(tools);
    shelf.known = true;
    const std::string text = dump_json({{"tools", std::move(note)}});
    if (store.get(shelf.store_key) != text) store.put(shelf.store_key, text, Sync::later);
  }

  static void require_declared_tools(const Shelf& shelf) {
    for (const std::string& name : shelf.idempotent) {
      if (name == "*" || std::ranges::any_of(shelf.tools, [&](const auto& tool) { return declares({name}, tool); }))
        continue;
      std::string names;
      for (const ListedTool& tool : shelf.tools) names += (names.empty() ? "" : ", ") + tool.own_name;
      const std::string problem = '"' + name + "\" is declared idempotent, but the MCP server \"" + shelf.name;
      throw Error(Fault::invalid, (problem + "\" has no such tool. It has: ").append(names));
    }
  }

  void refresh(Shelf& shelf) {
    if (Clock::now() < shelf.fresh_until || !links.due(shelf.link)) return;
    try {
      restock(shelf, shelf.source->list());
      links.succeeded(shelf.link);
      require_declared_tools(shelf);
    } catch (const Error& error) {
      if (error.fault() != Fault::unavailable) throw;
      links.failed(shelf.link, as_utf8(error.what()));
    }
    if (shelf.known) shelf.fresh_until = Clock::now() + kListLifetime;
  }

  std::pair<const Shelf*, std::string> find(const std::string& name) const {
    const std::scoped_lock lock(mutex);
    for (const Shelf& shelf : shelves)
      for (const ListedTool& tool : shelf.tools)
        if (tool.offered.name == name) return {&shelf, tool.own_name};
    return {};
  }
};

Toolbox::Toolbox(const Config& config, const NetworkPolicy& network, Links& links, Store& store)
    : state_(new State{links, store, built_in_names(config)}) {
  for (const McpConfig& server : config.mcp) {
    const std::string link = "mcp:" + server.name;
    state_->shelves.push_back({server.name, link, list_key(link, Json::array({server.url, server.command})),
                               server.idempotent, make_mcp_source(server, network)});
  }
  for (const A2aConfig& agent : config.a2a) {
    const std::string link = "a2a:" + agent.name;
    state_->shelves.push_back({agent.name, link, list_key(link, agent.url),
                               std::vector<std::string>(agent.idempotent ? 1 : 0, "*"),
                               make_a2a_source(agent, network)});
  }
  for (Shelf& shelf : state_->shelves) state_->recall(shelf);
}

Toolbox::~Toolbox() = default;

std::vector<ToolDescription> Toolbox::describe() {
  const std::scoped_lock listing(state_->listing);
  std::vector<ToolDescription> tools;
  for (Shelf& shelf : state_->shelves) {
    state_->refresh(shelf);
    for (const ListedTool& tool : shelf.tools)
      tools.emplace_back(tool.offered).idempotent = declares(shelf.idempotent, tool);
  }
  return tools;
}

std::vector<std::string> Toolbox::missing() const {
  const std::scoped_lock lock(state_->mutex);
  std::vector<std::string> links;
  for (const Shelf& shelf : state_->shelves)
    if (!shelf.known) links.push_back(shelf.link);
  return links;
}

ToolResult Toolbox::call(const ToolCall& call, const std::stop_token& stop) {
  const auto [shelf, own_name] = state_->find(call.name);
  if (shelf == nullptr) return {Outcome::failed, "there is no tool named " + call.name};
  if (stop.stop_requested()) return {Outcome::not_sent, "the run was stopped"};
  if (!state_->links.due(shelf->link)) return {Outcome::not_sent, state_->links.cause(shelf->link)};
  ToolResult result = shelf->source->call({call.id, own_name, call.arguments}, stop);
  if (result.outcome == Outcome::done || result.outcome == Outcome::failed)
    state_->links.succeeded(shelf->link);
  else if (!stop.stop_requested())
    state_->links.failed(shelf->link, result.content);
  return result;
}

std::string Toolbox::link_of(const std::string& tool) const {
  const Shelf* shelf = state_->find(tool).first;
  return shelf != nullptr ? shelf->link : "";
}

}  // namespace tercet::agent
