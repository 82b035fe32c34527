#pragma once

#include "memory/passage_index.h"

namespace tercet::agent {

// Splits and embeds the documents that wait in the index. Vectors are stored as they come, so after a kill or an error
// the work goes on from there. One process at a time.
void embed_waiting_documents(const Store& store, PassageIndex& index, Embedder& embedder,
                             const LongTermMemory::Notice& notice);

// A query that is longer than the model reads is the mean of its first passages.
Embedding embed_query(Embedder& embedder, std::string_view query);

}  // namespace tercet::agent
