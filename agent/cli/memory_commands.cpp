// `remember` and `recall`.
#include <CLI/CLI.hpp>
#include <iomanip>
#include <iostream>
#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "common/encoding.h"
#include "common/error.h"
#include "common/json.h"
#include "memory/configured_memory.h"
#include "memory/decoding.h"
#include "memory/document_files.h"

namespace tercet::agent {
namespace {

void print_memory_notice(const std::string& text) { std::cerr << text + '\n'; }

// Where the memory is, and what embeds it.
class MemoryOptions {
 public:
  void add_to(CLI::App& command) {
    place_.add_to(command);
    command.add_option("--embedder", embedder_, "A model's folder, or a server's URL; by default the one last used")
        ->type_name("DIR|URL");
    command.add_option("--embedder-name", embedder_name_, "The model to ask that server for")->needs("--embedder");
    command.add_option("--allow", allow_, "A host inside the boundary")->allow_extra_args(false);
    command.add_flag("--json", json, "Print JSON");
  }

  Config config() const { return place_.config({.allow = allow_}); }

  std::unique_ptr<LongTermMemory> open(Store& store, const Config& config) const {
    std::optional<EmbedderSettings> chosen = kept_embedder_settings(store);
    if (chosen && (!place_.config_file.empty() || !allow_.empty())) chosen->boundary = config.boundary;
    if (config.memory.embedder) chosen = {*config.memory.embedder, config.boundary};
    if (!embedder_.empty()) chosen = {from_flags(), config.boundary};
    if (!chosen)
      throw Error(Fault::invalid,
                  "long-term memory needs an embedding model: give --embedder DIR or URL, or --config with an "
                  "[embedder] table. `tercet agent init` fetches a model and writes one");
    return open_memory(store, chosen->embedder, chosen->boundary, print_memory_notice);
  }

  bool json = false;

 private:
  EmbedderConfig from_flags() const {
    if (!is_http_url(embedder_)) return {.path = source_name(embedder_)};
    std::string_view root = embedder_;
    for (const std::string_view end : {"/", "/embeddings"})
      if (root.ends_with(end)) root.remove_suffix(end.size());
    return {.url = std::string(root), .name = embedder_name_};
  }

  StateOptions place_;
  std::string embedder_;
  std::string embedder_name_;
  std::vector<std::string> allow_;
};

struct RememberOptions : MemoryOptions {
  std::vector<std::string> inputs;
  std::string name;
  std::string encoding;
  bool text = false;
  bool jsonl = false;
  bool forget = false;
  bool list = false;
  bool rebuild = false;
};

struct RecallOptions : MemoryOptions {
  std::vector<std::string> words;
  std::size_t count = 5;
};

std::string standard_input_bytes() {
  std::string bytes;
  std::string block(1 << 16, '\0');
  while (std::cin.read(block.data(), std::ssize(block)).gcount() > 0) {
    bytes.append(block, 0, static_cast<std::size_t>(std::cin.gcount()));
    if (bytes.size() > kMaxDocumentBytes) throw Error(Fault::invalid, "standard input holds more than 64 MiB");
  }
  return bytes;
}

std::vector<Document> documents_from(const std::string& input, const RememberOptions& options) {
  const Document note{options.name.empty() ? name_for_text(input) : options.name, input};
  if (options.text) return {note};
  const ReadingOptions reading{options.encoding, options.name, options.jsonl, print_memory_notice};
  if (input == "-") {
    const std::string bytes = standard_input_bytes();

    return documents_in(bytes, options.name.empty() ? name_for_text(bytes) : options.name, options.jsonl, reading);
  }
  std::error_code not_a_path;
  if (std::filesystem::exists(input, not_a_path)) return read_documents(input, reading);
  // A mistyped path, or a sentence without quotes, must not become memories.
  if (input.find_first_of(" \n") == std::string::npos || has_document_suffix(input))
    throw Error(Fault::not_found,
                "there is no file " + input + ". To remember it as text, give --text; put a sentence in quotes");
  return {note};
}

void add_documents(const RememberOptions& options) {
  if (options.inputs.empty()) throw CLI::RequiredError("a text, a file or a folder");
  if (options.inputs.size() > 1 && !options.name.empty())
    throw CLI::ValidationError("--name", "takes one text or file");
  std::vector<Document> documents;
  for (const std::string& input : options.inputs)
    std::ranges::move(documents_from(input, options), std::back_inserter(documents));
  if (documents.empty()) throw Error(Fault::invalid, "there is no text to remember; --forget deletes documents");
  const std::string only_name = documents.size() == 1 ? documents.front().name : "";
  const Config config = options.config();
  Store store(config.state);
  const Remembered counts = options.open(store, config)->remember(std::move(documents));

  nlohmann::ordered_json report = {{"added", counts.added},
                                   {"replaced", counts.replaced},
                                   {"unchanged", counts.unchanged},
                                   {"deleted", counts.deleted},
                                   {"waiting", counts.waiting}};
  std::string summary;
  for (const auto& [what, count] : report.items())
    if (count != 0) summary += (summary.empty() ? "" : ", ") + count.dump() + ' ' + what;
  if (!only_name.empty()) report["name"] = only_name;

  std::cout << (options.json ? dump_json(report) : summary + (only_name.empty() ? "" : ": " + only_name)) << '\n';
}

void forget_documents(const RememberOptions& options) {
  if (options.inputs.empty()) throw CLI::RequiredError("a document's name, a file or a folder");
  Store store(options.config().state, Store::Open::existing);
  LongTermMemory memory(store, nullptr, print_memory_notice);
  std::vector<std::string> names = options.inputs;
  for (std::string& name : names)
    if (!memory.knows(name) && !name.empty() && memory.knows(source_name(name))) name = source_name(name);
  const std::int64_t deleted = memory.forget(names);
  std::cout << (options.json ? dump_json({{"deleted", deleted}}) : std::to_string(deleted) + " deleted") << '\n';
}

void list_documents(const RememberOptions& options) {
  Store store(options.config().state, Store::Open::existing);
  Json all = Json::array();
  for (const DocumentInfo& document : LongTermMemory(store, nullptr, print_memory_notice).documents()) {
    if (options.json)
      all.push_back({{"name", document.name},
                     {"bytes", document.bytes},
                     {"passages", document.passages},
                     {"indexed", document.indexed}});
    else
      std::cout << std::setw(9) << document.bytes << " B  " << document.name
                << (document.indexed ? "\n" : "  (waiting)\n");
  }
  if (options.json) std::cout << dump_json(all) << '\n';
}

void rebuild_index(const RememberOptions& options) {
  const Config config = options.config();
  Store store(config.state, Store::Open::existing);
  const auto memory = options.open(store, config);
  memory->rebuild();
  const auto indexed = std::ranges::count(memory->documents(), true, &DocumentInfo::indexed);
  std::cout << (options.json ? dump_json({{"indexed", indexed}}) : std::to_string(indexed) + " indexed") << '\n';
}

void print_recall(LongTermMemory& memory, const std::string& query, const RecallOptions& options) {
  RecallTimes times;
  const std::vector<Recalled> found = memory.recall(query, options.count, &times);
  if (options.json) {
    using Millis = std::chrono::duration<double, std::milli>;
    Json passages = Json::array();
    for (const Recalled& passage : found)
      passages.push_back(
          {{"document", passage.document}, {"line", passage.line}, {"score", passage.score}, {"text", passage.text}});
    std::cout << dump_json({{"query", query},
                            {"passages", passages},
                            {"embedding_ms", Millis(times.embedding).count()},
                            {"search_ms", Millis(times.rest).count()}})
              << '\n';
  } else {
    if (found.empty()) print_memory_notice("nothing is remembered");
    for (const Recalled& passage : found) {
      std::cout << std::fixed << std::setprecision(3) << passage.score << "  " << passage.document
                << (passage.line > 1 ? ':' + std::to_string(passage.line) : "") << '\n';
      for (const std::string_view line : split_text(passage.text, '\n')) std::cout << "       " << line << '\n';
    }
  }
  std::cout.flush();
}

void recall_passages(const RecallOptions& options) {
  std::string query;
  for (const std::string& word : options.words) query += (query.empty() ? "" : " ") + word;
  if (is_blank(query)) throw CLI::ValidationError("query", "is empty");
  const Config config = options.config();
  Store store(config.state, Store::Open::existing);
  const auto memory = options.open(store, config);
  if (query != "-") {
    print_recall(*memory, query, options);
    return;
  }
  while (std::getline(std::cin, query))
    if (!is_blank(query)) print_recall(*memory, std::string(trim_space(query)), options);
}

}  // namespace

void add_memory_commands(CLI::App& program) {
  const auto remembering = std::make_shared<RememberOptions>();
  CLI::App& remember = *program.add_subcommand("remember", "Add, replace or delete documents in long-term memory");
  remember.add_option("input", remembering->inputs, "A text, a file, a folder, or - for standard input");
  remembering->add_to(remember);
  remember.add_option("--name", remembering->name, "The document's name; it replaces one of that name");
  remember.add_option("--encoding", remembering->encoding, "The files' encoding, where it cannot be told");
  remember.add_flag("--text", remembering->text, "The input is text, even if it looks like a path");
  remember.add_flag("--jsonl", remembering->jsonl, "The input is JSONL, whatever its name")->excludes("--text");
  remember.add_flag("--forget,--delete", remembering->forget,
                    "Delete these documents, or all from these files or folders");
  remember.add_flag("--list", remembering->list, "List the documents")->excludes("input", "--forget");
  remember
      .add_flag("--rebuild", remembering->rebuild, "Embed every document in the log again, as after a change of model")
      ->excludes("input", "--forget", "--list");
  remember.callback([remembering] {
    if (remembering->forget)
      forget_documents(*remembering);
    else if (remembering->list)
      list_documents(*remembering);
    else if (remembering->rebuild)
      rebuild_index(*remembering);
    else
      add_documents(*remembering);
  });

  const auto recalling = std::make_shared<RecallOptions>();
  CLI::App& recall = *program.add_subcommand("recall", "Search long-term memory by meaning");
  recall.add_option("query", recalling->words, "What to look for, or - for one query on each line of standard input")
      ->required();
  recalling->add_to(recall);
  recall.add_option("-k,--count", recalling->count, "How many passages")
      ->capture_default_str()
      ->check(CLI::Range(std::size_t{1}, kMaxRecalled));
  recall.callback([recalling] { recall_passages(*recalling); });
}

}  // namespace tercet::agent
