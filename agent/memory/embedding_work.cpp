#include "memory/embedding_work.h"

#include <algorithm>

#include "common/encoding.h"
#include "common/error.h"
#include "memory/decoding.h"
#include "memory/document_log.h"

namespace tercet::agent {
namespace {

constexpr std::size_t kPassagesAtOnce = 124;
constexpr std::size_t kMaxQueryBytes = 8 * kMaxPassageBytes;
constexpr std::chrono::seconds kBetweenNotices{10};

std::vector<Passage> passages_for(const Embedder& embedder, std::string_view text) {
  return split_passages(text, [&](std::string_view passage) { return embedder.fits(passage); });
}

std::vector<SplitDocument> next_documents(const Store& store, PassageIndex& index, const Embedder& embedder) {
  std::vector<SplitDocument> documents;
  std::size_t passages = 0;
  for (auto position = index.next_waiting(0); position != 0 && passages < kPassagesAtOnce;
       position = index.next_waiting(position)) {
    documents.push_back(
        {position, passages_for(embedder, change_in(store.record(kDocumentChain, position)).document.text)});
    passages += documents.back().passages.size();
  }
  return documents;
}

}  // namespace

void embed_waiting_documents(const Store& store, PassageIndex& index, Embedder& embedder,
                             const LongTermMemory::Notice& notice) {
  std::vector<std::string> texts;
  std::size_t embedded = 0;
  Deadline next_notice = Clock::now() + kBetweenNotices;
  const auto embed_texts = [&] {
    index.add_vectors(texts, embedder.embed(texts));
    embedded += texts.size();
    texts.clear();
    if (Clock::now() < next_notice) return;
    next_notice = Clock::now() + kBetweenNotices;
    notice(std::to_string(embedded) + " passages embedded; documents to go: " + std::to_string(index.count_waiting()));
  };

  while (index.next_waiting(0) != 0) {
    const std::vector<SplitDocument> documents = next_documents(store, index, embedder);
    for (const SplitDocument& document : documents) {
      for (const Passage& passage : document.passages) {
        if (!index.has_vector(passage.text)) texts.push_back(passage.text);
        if (texts.size() == kPassagesAtOnce) embed_texts();
      }
    }
    if (!texts.empty()) embed_texts();
    index.publish(documents);
  }
  index.drop_unused_vectors();
}

Embedding embed_query(Embedder& embedder, std::string_view query) {
  std::vector<std::string> texts;
  for (Passage& passage : passages_for(embedder, valid_utf8(trim_space(query).substr(0, kMaxQueryBytes))))
    texts.push_back(std::move(passage.text));
  if (texts.empty()) throw Error(Fault::invalid, "the query is blank");
  const std::vector<Embedding> vectors = embedder.embed(texts);
  Embedding sum(vectors.front().size());
  for (const Embedding& vector : vectors) std::ranges::transform(sum, vector, sum.begin(), std::plus{});
  return unit_vector(std::move(sum));
}

}  // namespace tercet::agent
