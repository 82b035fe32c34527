#include "loop/memory_tools.h"

#include <nlohmann/json.hpp>

#include "common/error.h"
#include "common/json.h"
#include "loop/wording.h"
#include "memory/configured_memory.h"
#include "memory/decoding.h"

namespace tercet::agent {
namespace {

constexpr std::size_t kRecalledByTool = 5;
constexpr std::size_t kQueryBytes = 4096;

}  // namespace

MemoryTools::MemoryTools(const EmbedderConfig& embedder, const BoundaryConfig& boundary, Links& links, Store& store)
    : links_(links), served_(!embedder.url.empty()), memory_(open_memory(store, embedder, boundary)) {}

std::vector<ToolDescription> MemoryTools::describe() {
  return {{"remember", "Saves a fact in long-term memory.",
           R"({"type":"object","properties":{"text":{"type":"string"}},"required":["text"]})", true},
          {"recall", "Searches long-term memory.",
           R"({"type":"object","properties":{"query":{"type":"string"}},"required":["query"]})", true}};
}

std::vector<std::string> MemoryTools::recall(const std::string& query, std::size_t count) {
  std::vector<std::string> notes;
  try {
    for (Recalled& found : memory_->recall(query.substr(0, character_start(query, kQueryBytes)), count)) {
      notes.push_back(std::move(found.text));
    }
  } catch (const Error& error) {
    if (error.fault() == Fault::unavailable) links_.failed(kEmbedderLink, error.what());
    throw;
  }
  if (served_) links_.succeeded(kEmbedderLink);
  return notes;
}

ToolResult MemoryTools::call(const ToolCall& call) {
  const bool remembers = call.name == "remember";
  const std::string name = remembers ? "text" : "query";
  const Json argument = parse_json(call.arguments).value(name, Json());
  const std::string text = argument.is_string() ? argument.get<std::string>() : "";
  if (is_blank(text)) return {Outcome::failed, "give the string \"" + name + "\""};
  if (remembers) {
    // The document is named by its text, so a repeat adds nothing; the commit of the result makes it durable.
    memory_->remember({{.text = text}}, Sync::later);
    return {Outcome::done, "Remembered."};
  }
  try {
    const std::vector<std::string> notes = recall(text, kRecalledByTool);
    return {Outcome::done, notes.empty() ? "Nothing is remembered." : "- " + joined(notes, "\n- ")};
  } catch (const Error& error) {
    if (error.fault() != Fault::unavailable) throw;
    return {Outcome::not_sent, error.what()};
  }
}

}  // namespace tercet::agent
