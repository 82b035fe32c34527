#include "deploy/bundle.h"

#include <toml++/toml.h>

#include <algorithm>
#include <iterator>
#include <set>
#include <sstream>

#include "common/error.h"
#include "deploy/bundle_tree.h"
#include "deploy/gguf.h"
#include "deploy/paths.h"
#include "deploy/program_kind.h"
#include "deploy/shared_libraries.h"
#include "link/boundary.h"
#include "loop/config.h"
#include "memory/onnx_runtime.h"

namespace tercet::agent {
namespace {

namespace fs = std::filesystem;
using Command = std::vector<std::string>;

// The tables under a key, whether it is written [key] or [[key]].
std::vector<toml::table*> tables_at(toml::table& file, std::string_view key) {
  if (toml::table* only = file[key].as_table()) return {only};
  std::vector<toml::table*> tables;
  if (toml::array* list = file[key].as_array())
    for (toml::node& entry : *list) tables.push_back(entry.as_table());
  return tables;
}

// A line for the shell is taken apart only if it is plain words.
Command without_shell(const Command& command) {
  if (command.size() != 3 || command[0] != "/bin/sh" || command[1] != "-c" ||
      command[2].find_first_of("|&;<>()$`\\\"'*?[]#~{}\n") != std::string::npos)
    return command;
  std::istringstream line(command[2]);
  const Command words{std::istream_iterator<std::string>(line), {}};
  return words.empty() || words[0].find('=') != std::string::npos ? command : words;
}

class Bundler {
 public:
  Bundler(const BundleOptions& options, const Progress& progress)
      : options_(options),
        progress_(progress),
        config_(load_config(options.config)),
        file_(toml::parse(config_.source)),
        tree_(options.archive, progress) {}

  std::vector<std::string> pack() {
    for (const fs::path& extra : options_.include) pack_included(extra);
    pack_models();
    pack_tools();
    tree_.add_this_program(pack_embedder());
    if (!config_.boundary.ca_file.empty())
      tables_at(file_, "boundary")
          .at(0)
          ->insert_or_assign("ca_file", carry(config_.boundary.ca_file, "files").string());
    note_services();
    file_.insert_or_assign("state", state_on_target().string());

    std::ostringstream text;
    text << toml::toml_formatter(
                file_, toml::format_flags::allow_unicode_strings | toml::format_flags::allow_multi_line_strings)
         << '\n';
    tree_.add_text("agent.toml", text.str());
    std::string manifest = "Tercet agent bundle, format 1, made by release " TERCET_VERSION
                           ".\n\n"
                           "  sha256sum -c SHA256SUMS\n  bin/tercet-agent run agent.toml \"TASK\"\n\n"
                           "Besides Linux and /bin/sh, this machine must supply:";
    for (const std::string& need : needs_) manifest += "\n  " + need;
    tree_.add_text("BUNDLE.txt", manifest + (needs_.empty() ? " nothing.\n" : "\n"));
    tree_.write();
    return {needs_.begin(), needs_.end()};
  }

 private:
  // What lies in the configuration's folder keeps its place, and anything else goes under `home`.
  fs::path carry(const fs::path& source, const fs::path& home) {
    const fs::path normal = (source.lexically_normal() / "x").parent_path();  // with no trailing slash
    const fs::path place = path_inside(config_.folder, normal).value_or(tree_.free_place(home, normal));
    const std::vector<std::string> parts = gguf_parts(normal.filename());
    for (const std::string& part : parts) tree_.add(normal.parent_path() / part, place.parent_path() / part);
    progress_("packing " + normal.string());
    return place;
  }

  void pack_included(const fs::path& extra) {
    const auto place = path_inside(config_.folder, extra);
    if (!place)
      throw Error(Fault::invalid,
                  "--include takes what lies in " + config_.folder.string() + ", not " + extra.string());
    tree_.add(extra, *place);
    progress_("packing " + extra.string());
  }

  void pack_models() {
    std::vector<toml::table*> tables = tables_at(file_, "model");
    tables.resize(1);
    std::ranges::copy(tables_at(file_, "fallback_model"), std::back_inserter(tables));
    for (std::size_t index = 0; index < tables.size(); ++index) {
      const ModelConfig& model = config_.models.at(index);
      for (const char* flag : {"-hf", "-hfr", "--hf-repo", "-mu", "--model-url"})
        if (std::ranges::count(model.command, flag) > 0)
          throw Error(Fault::invalid, std::string("the model's command downloads with ") + flag +
                                          ", which cannot work across an air gap. Give it --model FILE.");
      if (model.command.empty())
        note_service("a model", model.url);
      else
        pack_command(model.command, config_.folder, true, *tables[index]);
    }
  }

  void pack_tools() {
    const std::vector<toml::table*> tables = tables_at(file_, "mcp");
    for (std::size_t index = 0; index < tables.size(); ++index) {
      const McpConfig& mcp = config_.mcp.at(index);
      note_service("the MCP server " + mcp.name, mcp.url);
      if (mcp.command.empty()) continue;
      const auto folder = path_inside(config_.folder, mcp.folder);
      if (!folder)
        throw Error(Fault::invalid, "the MCP server " + mcp.name + " runs in " + mcp.folder.string() +
                                        ". To be packed, it must run in or below the configuration's folder.");
      tree_.add_folder(*folder);
      if (tables[index]->contains("folder")) tables[index]->insert_or_assign("folder", folder->string());
      pack_command(without_shell(mcp.command), mcp.folder, false, *tables[index]);
    }
  }

  // A model's files are all carried. A tool's are left if they lie elsewhere, for those are the machine's own data.
  void pack_command(const Command& command, const fs::path& folder, bool is_model, toml::table& table) {
    const auto from_folder = [&](const fs::path& place) {
      const fs::path relative = (config_.folder / place).lexically_normal().lexically_relative(folder);
      return (relative.has_parent_path() ? relative : "." / relative).string();  // a bare name is sought in PATH
    };
    const auto program = pack_program(command[0], folder);
    toml::array words{program ? from_folder(*program) : command[0]};
    for (auto word = command.begin() + 1; word != command.end(); ++word) {
      const std::size_t start = word->starts_with('-') ? word->find('=') + 1 : 0;
      const fs::path named = folder / word->substr(start);
      std::error_code not_a_path;
      const auto inside = path_inside(config_.folder, named);
      const bool exists = word->size() > start && fs::exists(named, not_a_path);
      const bool is_file = fs::is_regular_file(named, not_a_path);
      if ((is_file && (is_model || inside)) || (is_model && word->ends_with(".gguf"))) {
        words.push_back(word->substr(0, start) + from_folder(carry(named, "models")));
      } else if (inside && exists && is_included(named)) {
        words.push_back(word->substr(0, start) + from_folder(*inside));
      } else {
        if (exists || (*word)[start] == '/')
          needs_.insert("the path " + word->substr(start) + ", which " + command[0] + " is given");
        words.push_back(*word);
      }
    }
    table.erase("args");
    table.insert_or_assign("command", std::move(words));
  }

  // Returns its place in the bundle, or nothing if it is left to the other machine.
  std::optional<fs::path> pack_program(const std::string& name, const fs::path& folder) {
    if (left_to_target(name)) return std::nullopt;
    const auto found = find_program(name);
    if (!found || !fs::is_regular_file(folder / *found))
      throw Error(
          Fault::not_found,
          "cannot pack " + name + ", which is not installed. If the other machine has it, say --on-target " + name);
    const fs::path program = (folder / *found).lexically_normal();
    const ProgramKind kind = inspect_program(program);
    if (const auto packed = tree_.add_if_packed(program)) return packed;
    if (kind.interpreter.empty()) return tree_.add_program(program);
    if (kind.script && (kind.interpreter == "sh" || left_to_target(kind.interpreter))) return carry(program, "files");
    // A virtual environment only points to a Python that lies elsewhere.
    if (!kind.script && is_included(program) && !fs::exists(program.parent_path() / "../pyvenv.cfg"))
      return path_inside(config_.folder, program);
    throw Error(Fault::invalid, "cannot pack " + name + ": it needs an installation of " + kind.interpreter +
                                    ", and what that would run. If the other machine has one, say --on-target " +
                                    kind.interpreter +
                                    ". Otherwise put one that can be moved beside the configuration, name it in the "
                                    "command, and --include it.");
  }

  bool left_to_target(const std::string& name) {
    const bool left = std::ranges::any_of(options_.on_target, [&](const std::string& there) {
      return there == name || there == fs::path(name).filename();
    });
    if (left) needs_.insert("the program " + name);
    return left;
  }

  bool is_included(const fs::path& path) const {
    return std::ranges::any_of(options_.include,
                               [&](const fs::path& extra) { return path_inside(extra, path).has_value(); });
  }

  // Returns the libraries that this program will open for it.
  std::map<std::string, fs::path> pack_embedder() {
    if (!config_.memory.embedder) return {};
    const EmbedderConfig& embedder = *config_.memory.embedder;
    note_service("an embedder", embedder.url);
    if (embedder.path.empty()) return {};
    const fs::path runtime = locate_library(embedder.runtime.empty() ? find_onnx_runtime() : embedder.runtime);
    const std::string name = "libonnxruntime.so.1";
    toml::table& table = *tables_at(file_, "embedder").at(0);
    table.insert_or_assign("path", carry(embedder.path, "models").string());
    table.insert_or_assign("runtime", "programs/tercet-agent/" + name);
    return {{name, runtime}};
  }

  void note_services() {
    for (const A2aConfig& peer : config_.a2a) note_service("the agent " + peer.name, peer.url);
    if (config_.sandbox) note_service("a sandbox server", config_.sandbox->url);
    if (config_.outbox) note_service("the outbox's receiver", config_.outbox->url);
  }

  void note_service(const std::string& what, const std::string& url) {
    if (!url.empty()) needs_.insert(what + " at " + Url(url).origin());
  }

  fs::path state_on_target() const {
    if (const auto inside = path_inside(config_.folder, config_.state)) return *inside;
    return file_["state"].value_or(std::string()).starts_with('/') ? config_.state : "state";
  }

  const BundleOptions& options_;
  const Progress& progress_;
  const Config config_;
  toml::table file_;
  BundleTree tree_;
  std::set<std::string> needs_;
};

}  // namespace

std::vector<std::string> make_bundle(const BundleOptions& options, const Progress& progress) {
  return Bundler(options, progress).pack();
}

}  // namespace tercet::agent
