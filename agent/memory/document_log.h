#pragma once

#include <optional>
#include <string>
#include <vector>

#include "memory/long_term_memory.h"

// Long-term memory's records in the store, format 1: one chain of documents, and one of the embedders used on them.
namespace tercet::agent {

inline constexpr std::string_view kDocumentChain = ".memory";
inline constexpr std::string_view kEmbedderChain = ".embedder";

struct DocumentChange {
  Document document;
  bool is_deletion = false;
};

struct EmbedderRecord {
  std::string name;
  std::string identity;
  Embedding probe;
};

Entry entry_for(const DocumentChange& change);
Entry entry_for(const EmbedderRecord& embedder);
DocumentChange change_in(const Record& record);
EmbedderRecord embedder_in(const Record& record);

// In commits of bounded size, so that other writers get their turn. The caller keeps other appenders away.
void append_to_chain(Store& store, std::string_view chain, std::vector<Entry> entries, Sync sync);

}  // namespace tercet::agent
