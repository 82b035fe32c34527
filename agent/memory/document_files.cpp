#include "memory/document_files.h"

#include <algorithm>
#include <array>
#include <map>
#include <nlohmann/json.hpp>

#include "common/encoding.h"
#include "common/error.h"
#include "common/json.h"
#include "memory/decoding.h"

namespace tercet::agent {
namespace {

constexpr std::uintmax_t kMaxReadBytes = std::uintmax_t{1} << 30;
constexpr int kMaxRecordDepth = 64;
constexpr std::array<std::string_view, 5> kTextSuffixes = {".txt", ".text", ".md", ".markdown", ".rst"};

std::string suffix_of(const std::filesystem::path& file) { return lower_case(file.extension().string()); }
bool has_jsonl_suffix(const std::filesystem::path& file) {
  return suffix_of(file) == ".jsonl" || suffix_of(file) == ".ndjson";
}
std::string shown(const Json& value) {
  if (value.is_null()) return {};
  return value.is_string() ? value.get<std::string>() : dump_json(value);
}

const Json* first_field(const Json& record, std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names)
    for (const auto& [key, value] : record.items())
      if (equal_in_any_case(trim_space(key), name)) return &value;
  return nullptr;
}

const Json* id_of(const Json& record) { return record.is_object() ? first_field(record, {"id", "_id"}) : nullptr; }

// Its title and text, or failing those all of its fields but the id.
std::string record_text(const Json& record) {
  if (record.is_string()) return record;
  if (!record.is_object()) throw Error(Fault::invalid, "a record must be an object or a string");
  const Json* title = first_field(record, {"title"});
  if (const Json* body = first_field(record, {"text", "content", "body", "page_content"}))
    return (title != nullptr ? shown(*title) + '\n' : "") + shown(*body);
  std::string text;
  for (const auto& [key, value] : record.items())
    if (&value != id_of(record)) text += key + ": " + shown(value) + '\n';
  return text;
}

std::vector<Document> records_in(std::string_view text, const std::string& source, const ReadingOptions& options) {
  std::vector<Document> documents;
  std::map<std::string, std::size_t> line_of;
  std::vector<std::size_t> lines_without_text;
  std::size_t line = 0;
  for (const std::string_view json : split_text(text, '\n')) {
    ++line;
    if (is_blank(json)) continue;
    try {
      const Json record = parse_json(json, kMaxRecordDepth);
      std::string name = id_of(record) != nullptr ? shown(*id_of(record)) : "";
      if (name.empty()) name = "record-" + std::to_string(line_of.size() + 1);
      if (const auto [first, is_new] = line_of.emplace(name, line); !is_new)
        throw Error(Fault::invalid, "line " + std::to_string(first->second) + " already has the id " + name);
      if (std::string body = record_text(record); is_blank(body))
        lines_without_text.push_back(line);
      else
        documents.push_back({std::string(source).append("#").append(name), std::move(body), source});
    } catch (const Error& error) {
      throw Error(Fault::invalid,
                  "line " + std::to_string(line) + ": " + error.what() + " (JSONL has one record on each line)");
    }
  }
  if (!lines_without_text.empty())
    options.notice("left out " + std::to_string(lines_without_text.size()) + " records of " + source +
                   " that have no text, the first on line " + std::to_string(lines_without_text.front()));
  return documents;
}

std::vector<std::filesystem::path> document_files_under(const std::filesystem::path& folder,
                                                        const ReadingOptions& options) {
  std::vector<std::filesystem::path> files;
  std::vector<std::filesystem::path> others;
  for (auto entry = std::filesystem::recursive_directory_iterator(folder); entry != std::filesystem::end(entry);
       ++entry) {
    if (entry->path().filename().string().starts_with('.'))
      entry.disable_recursion_pending();
    else if (entry->is_regular_file() && has_document_suffix(entry->path()))
      files.push_back(entry->path());
    else if (entry->is_symlink() || !entry->is_directory())
      others.push_back(entry->path());
  }
  if (!others.empty())
    options.notice("left out " + std::ranges::min(others).string() +
                   (others.size() > 1 ? " and " + std::to_string(others.size() - 1) + " more" : "") +
                   ": a folder gives only its text, Markdown and JSONL files");
  if (files.empty()) throw Error(Fault::invalid, folder.string() + " holds no text, Markdown or JSONL file");
  std::ranges::sort(files);
  return files;
}

}  // namespace

std::string source_name(const std::filesystem::path& path) {
  std::filesystem::path whole = std::filesystem::absolute(path).lexically_normal();
  return (whole.has_filename() ? whole : whole.parent_path()).string();
}

bool has_document_suffix(const std::filesystem::path& file) {
  return has_jsonl_suffix(file) || std::ranges::find(kTextSuffixes, suffix_of(file)) != kTextSuffixes.end();
}

std::vector<Document> documents_in(std::string_view bytes, const std::string& source, bool is_jsonl,
                                   const ReadingOptions& options) try {
  std::optional<DecodedText> decoded = decode_text(bytes, options.encoding);
  if (!decoded) throw Error(Fault::invalid, "it is not text. Documents are plain text, Markdown or JSONL");
  if (!decoded->guess.empty()) options.notice("read " + source + " as " + decoded->guess + "; if not, give --encoding");
  // A failed export leaves an empty file, which must not wipe out what it held before.
  if (is_blank(decoded->text)) {
    options.notice("left out " + source + ": it is empty");
    return {};
  }
  if (is_jsonl) return records_in(decoded->text, source, options);
  return {{source, std::move(decoded->text), source}};
} catch (const Error& error) {
  throw Error(error.fault(), source + ": " + error.what());
}

std::vector<Document> read_documents(const std::filesystem::path& path, const ReadingOptions& options) try {
  if (!options.name.empty() && std::filesystem::is_directory(path))
    throw Error(Fault::invalid, "a name is for one file, and " + path.string() + " is a folder");
  const auto files = std::filesystem::is_directory(path) ? document_files_under(path, options) : std::vector{path};
  std::uintmax_t bytes = 0;
  for (const std::filesystem::path& file : files) {
    if (!std::filesystem::is_regular_file(file))
      throw Error(Fault::invalid, file.string() + " is not a regular file; give a stream as -, on standard input");
    bytes += std::filesystem::file_size(file);
  }
  if (bytes > kMaxReadBytes) throw Error(Fault::invalid, path.string() + " holds more than 1 GiB; add it in parts");
  std::vector<Document> documents;
  for (const std::filesystem::path& file : files) {
    const std::string source = options.name.empty() ? source_name(file) : options.name;
    std::ranges::move(documents_in(read_file(file), source, options.jsonl || has_jsonl_suffix(file), options),
                      std::back_inserter(documents));
  }
  return documents;
} catch (const std::filesystem::filesystem_error& error) {
  throw Error(Fault::invalid,
              "cannot read " + (error.path1().empty() ? path : error.path1()).string() + ": " + error.code().message());
}

}  // namespace tercet::agent
