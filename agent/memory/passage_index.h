#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "memory/long_term_memory.h"
#include "memory/passages.h"
#include "memory/sqlite.h"

namespace tercet::agent {

// A document's passages, once each of them has a vector.
struct SplitDocument {
  std::int64_t position = 0;  // of its record
  std::vector<Passage> passages;
};

// What follows from the log for one embedder: the documents that now exist, their passages, and a vector for each.
// A passage is known by its label, a hash of its text, so a new version of a document keeps the vectors of what stayed.
// Nothing here is synced: whatever a power cut takes is worked out again. For one thread at a time.
class PassageIndex {
 public:
  struct Stored {
    std::string text;
    Embedding vector;
  };

  explicit PassageIndex(const std::filesystem::path& folder);

  bool has_followed(const RunInfo& chain);
  // Takes in the log's new records. A document's old passages stop being found at once; its new ones wait.
  void follow(const Store& store, const RunInfo& chain);

  enum class Match : std::uint8_t { absent, different, same };
  Match compare(const Document& document);
  std::vector<std::string> names_from(const std::string& source);
  std::vector<std::string> names_matching(const std::string& name_source_or_folder);
  std::vector<DocumentInfo> documents();
  bool is_empty();

  std::int64_t count_waiting();
  std::int64_t next_waiting(std::int64_t after);  // a record's position, or 0
  bool has_vector(std::string_view text);
  void add_vectors(const std::vector<std::string>& texts, const std::vector<Embedding>& vectors);
  void publish(const std::vector<SplitDocument>& documents);
  // Only while no other process is between add_vectors and publish.
  void drop_unused_vectors();

  std::int64_t revision();  // changes whenever the labels in use may have
  std::vector<std::int64_t> labels_in_use();
  std::optional<Stored> find(std::int64_t label);
  // Sets the document and line of the passage's latest use. False if it has none.
  bool locate(std::int64_t label, Recalled& passage);

 private:
  void delete_document(const std::string& name);

  Sqlite database_;
};

}  // namespace tercet::agent
