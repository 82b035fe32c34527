#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "memory/long_term_memory.h"

namespace tercet::agent {

struct ReadingOptions {
  std::string encoding{};                                     // empty to find out
  std::string name{};                                         // stands in for a single file's path
  bool jsonl = false;                                         // whatever a file is called
  LongTermMemory::Notice notice = [](const std::string&) {};  // hears of guessed encodings and of files left out
};

// A text is one document, named `source`. JSONL has one in each record, named SOURCE#ID or SOURCE#NUMBER.
std::vector<Document> documents_in(std::string_view bytes, const std::string& source, bool is_jsonl,
                                   const ReadingOptions& options);

// A file's, or those of the text, Markdown and JSONL files under a folder. Their source is source_name(file).
std::vector<Document> read_documents(const std::filesystem::path& path, const ReadingOptions& options);
// The same however the path is spelled.
std::string source_name(const std::filesystem::path& path);

bool has_document_suffix(const std::filesystem::path& file);

}  // namespace tercet::agent
