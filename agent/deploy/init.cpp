#include "deploy/init.h"

#include <unistd.h>

#include <toml++/toml.h>
#include <algorithm>
#include <random>
#include <sstream>

#include "common/encoding.h"
#include "common/error.h"
#include "common/http_server.h"
#include "deploy/gguf.h"
#include "deploy/model_hub.h"
#include "deploy/paths.h"

namespace tercet::agent {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kContextTokens = 8192;

std::string toml_text(const std::string& text) {
  std::ostringstream written;
  written << toml::toml_formatter(toml::value<std::string>(text), toml::format_flags::allow_unicode_strings);
  return written.str();
}

// Relative where it can be, so that the folder may move.
std::string toml_path(const fs::path& folder, const fs::path& path) {
  return toml_text(path_inside(folder, path).value_or(fs::absolute(path).lexically_normal()));
}

// The parts of OWNER/REPOSITORY[/FILE...]; none if the name can only be a path.
std::vector<std::string> hub_name_parts(const std::string& name) {
  std::vector<std::string> parts;
  for (const std::string_view part : split_text(name, '/')) {
    if (part.empty() || part.starts_with('.') || part.starts_with('~')) return {};
    parts.emplace_back(part);
  }
  return parts;
}

fs::path obtain_model(const InitOptions& options, ModelHub& hub) {
  if (fs::is_regular_file(options.model)) return options.model;
  const std::vector<std::string> parts = hub_name_parts(options.model);
  if (parts.size() < 3 || !options.model.ends_with(".gguf"))
    throw Error(Fault::not_found, "the model \"" + options.model +
                                      "\" is neither a file nor OWNER/REPOSITORY/FILE.gguf on the model hub");
  const std::string repository = parts[0] + "/" + parts[1];
  const fs::path models = options.folder / "models";
  for (const std::string& file : gguf_parts(options.model.substr(repository.size() + 1)))
    hub.download(repository, file, models / fs::path(file).filename());
  return models / parts.back();
}

fs::path obtain_embedder(const InitOptions& options, ModelHub& hub) {
  if (const fs::path local = options.embedder; fs::is_directory(local)) {
    if (!fs::exists(local / "tokenizer.json") ||
        !(fs::exists(local / "model.onnx") || fs::exists(local / "onnx/model.onnx")))
      throw Error(Fault::invalid, options.embedder + " must hold tokenizer.json, and model.onnx or onnx/model.onnx");
    return local;
  }
  const std::vector<std::string> parts = hub_name_parts(options.embedder);
  if (parts.size() != 2)
    throw Error(Fault::not_found,
                "the embedder \"" + options.embedder + "\" is neither a folder nor OWNER/REPOSITORY on the model hub");
  const fs::path folder = options.folder / "models" / parts[1];
  for (const char* file : {"tokenizer.json", "onnx/model.onnx"}) hub.download(options.embedder, file, folder / file);
  for (const char* file : {"sentence_bert_config.json", "1_Pooling/config.json"})
    if (hub.has(options.embedder, file)) hub.download(options.embedder, file, folder / file);
  return folder;
}

std::string find_llama_server(const std::string& chosen, const Progress& progress) {
  if (!chosen.empty()) {
    const auto program = find_program(chosen);
    if (!program || access(program->c_str(), X_OK) != 0 || fs::is_directory(*program))
      throw Error(Fault::not_found, chosen + " is not a program");
    return fs::absolute(*program).lexically_normal();
  }
  const fs::path beside = fs::read_symlink("/proc/self/exe").parent_path() / "llama-server";
  if (fs::exists(beside)) return beside;
  if (const auto program = find_program("llama-server")) return *program;
  progress(
      "llama-server is not in PATH. Before the first run, install llama.cpp: with `conda install -c conda-forge "
      "llama.cpp`, or from https://github.com/ggml-org/llama.cpp/releases");
  return "llama-server";
}

// A port of its own keeps a deployment from talking to another's model. These lie below those that clients are given.
std::uint16_t free_port() {
  std::random_device random;
  for (int tries = 1;; ++tries) {
    try {
      return listen_on("127.0.0.1:" + std::to_string(20000 + random() % 10000)).port;
    } catch (const Error&) {
      if (tries == 100) throw;
    }
  }
}

std::string model_section(const InitOptions& options, const std::string& server, const fs::path& model,
                          const GgufFacts& facts) {
  const std::string port = std::to_string(options.port != 0 ? options.port : free_port());
  const std::int64_t context =
      facts.context_tokens == 0 ? kContextTokens : std::min(facts.context_tokens, kContextTokens);
  std::ostringstream text;
  text << "[model]\nurl = \"http://127.0.0.1:" << port << "/v1\"\n"
       << "context_tokens = " << context << " # the same as --ctx-size\n";
  if (!facts.knows_tools)
    text << "constrained = true # this model has no tool calls of its own, so it is held to a JSON Schema\n";
  text << "# Started when nothing answers at the url, and ended with the agent.\n"
       << "command = [\n  " << toml_text(server) << ",\n  \"--model\", " << toml_path(options.folder, model) << ",\n"
       << R"(  "--host", "127.0.0.1", "--port", ")" << port << "\",\n"
       << R"(  "--ctx-size", ")" << context << R"(", "--parallel", "1", "--cache-ram", "512",)" << '\n'
       << R"(  "--jinja", "--offline",)" << "\n]\n";
  return text.str();
}

}  // namespace

fs::path init_deployment(const InitOptions& options, const Progress& progress) {
  const fs::path file = (options.folder / "agent.toml").lexically_normal();
  if (fs::exists(file))
    throw Error(Fault::conflict, file.string() + " exists already. Move it, or name another folder.");
  const std::string server = find_llama_server(options.server, progress);
  ModelHub hub(progress);
  const fs::path embedder = options.embedder == "none" ? "" : obtain_embedder(options, hub);  // the smaller first
  const fs::path model = obtain_model(options, hub);
  const GgufFacts facts = read_gguf_facts(model);
  std::string text = R"(version = 1
state = "state"

[boundary]
allow = ["loopback"] # add each host or range that the agent may reach

)" + model_section(options, server, model, facts);
  if (!embedder.empty()) text += "\n[embedder]\npath = " + toml_path(options.folder, embedder) + "\n";
  if (!embedder.empty() && !facts.knows_tools)
    text += "\n[memory]\ntools = false # such a model would remember at random. Each task still recalls.\n";
  text += R"(
[agent]
instructions = "You are a careful assistant. Use your tools for facts, and answer briefly."

# Tools come from MCP servers:
# [[mcp]]
# name = "plant"
# command = ["./plant-server", "--line", "2"]
)";
  make_folder(options.folder, 0755);
  replace_file(file, text, 0644);
  return file;
}

}  // namespace tercet::agent
