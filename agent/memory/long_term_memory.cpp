#include "memory/long_term_memory.h"

#include <algorithm>
#include <iostream>
#include <map>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

#include "common/sha256.h"
#include "memory/byte_lock.h"
#include "memory/decoding.h"
#include "memory/document_log.h"
#include "memory/embedding_work.h"
#include "memory/passage_search.h"

namespace tercet::agent {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view kIndexFormat = "1";
constexpr std::size_t kMaxNameBytes = 4096;
constexpr auto kPatienceWithIndexer = 2s;

// Bytes of the lock file. The first is held briefly, to extend the log or follow it; the second while embedding.
constexpr std::int64_t kLogLock = 0;
constexpr std::int64_t kIndexerLock = 1;

void check_and_clean(Document& document) {
  if (document.text.size() > kMaxDocumentBytes || document.name.size() > kMaxNameBytes)
    throw Error(Fault::invalid, "a document can have 64 MiB of text and a name of 4096 bytes, and \"" +
                                    valid_utf8(document.name.substr(0, 200)) + "\" has more");
  document.text = valid_utf8(document.text);
  document.source = valid_utf8(document.source);
  document.name = document.name.empty() ? name_for_text(document.text) : valid_utf8(document.name);
  if (is_blank(document.text)) throw Error(Fault::invalid, "there is no text to remember");
}

}  // namespace

std::string name_for_text(std::string_view text) { return "note-" + sha256_hex(text).substr(0, 16); }

class LongTermMemory::State {
 public:
  State(Store& store, std::unique_ptr<Embedder> embedder, Notice notice, std::function<void()> on_accepted)
      : store_(store),
        embedder_(std::move(embedder)),
        notice_(std::move(notice)),
        on_accepted_(std::move(on_accepted)) {
    if (!notice_) notice_ = [](const std::string& text) { std::cerr << "memory: " + text + '\n'; };
  }

  Remembered remember(std::vector<Document> documents, Sync sync) {
    for (Document& document : documents) check_and_clean(document);
    const std::scoped_lock turn(mutex_);
    // Documents are taken even while a served embedder cannot be reached.
    const bool is_reached = unless_unreachable([&] { require_same_embedder(); });
    Remembered counts;
    {
      const Fd lock = lock_log();
      follow_log();
      append_to_chain(store_, kDocumentChain, changes_for(std::move(documents), counts), sync);
      follow_log();
    }
    if (is_reached)
      unless_unreachable([&] {
        require_same_embedder();  // another process may just have changed it
        index_waiting();
        search().update();
      });
    counts.waiting = index_->count_waiting();
    return counts;
  }

  std::int64_t forget(const std::vector<std::string>& names) {
    const std::scoped_lock turn(mutex_);
    const Fd lock = lock_log();
    follow_log();
    std::set<std::string> doomed;
    for (const std::string& name : names) {
      const std::vector<std::string> matches = index_->names_matching(valid_utf8(name));
      if (matches.empty()) throw Error(Fault::not_found, "no document is named \"" + name + "\", or came from there");
      doomed.insert(matches.begin(), matches.end());
    }
    std::vector<Entry> entries;
    entries.reserve(doomed.size());
    for (const std::string& name : doomed) entries.push_back(entry_for(DocumentChange{{name}, true}));
    append_to_chain(store_, kDocumentChain, std::move(entries), Sync::now);
    follow_log();
    if (const Fd indexer = try_lock_byte(lock_file(), kIndexerLock)) index_->drop_unused_vectors();
    return std::ssize(doomed);
  }

  std::vector<Recalled> recall(std::string_view query, std::size_t count, RecallTimes& times) {
    if (count > kMaxRecalled) throw Error(Fault::invalid, "at most 1000 passages can be recalled at once");
    const std::scoped_lock turn(mutex_);
    const auto start = Clock::now();
    catch_up();
    if (index_->is_empty() || count == 0 || is_blank(query)) return {};
    require_same_embedder();
    if (index_->next_waiting(0) != 0) index_waiting_if_possible();
    const auto before_embedding = Clock::now();
    const Embedding vector = embed_query(*embedder_, query);
    times.embedding = Clock::now() - before_embedding;
    std::vector<Recalled> found = search().nearest(vector, count);
    times.rest = Clock::now() - start - times.embedding;
    return found;
  }

  bool knows(const std::string& name) {
    const std::scoped_lock turn(mutex_);
    catch_up();
    return !index_->names_matching(valid_utf8(name)).empty();
  }

  std::vector<DocumentInfo> documents() {
    const std::scoped_lock turn(mutex_);
    catch_up();
    return index_->documents();
  }

  void rebuild() {
    const std::scoped_lock turn(mutex_);
    const EmbedderRecord& ours = describe_embedder();
    {
      const Fd lock = lock_log();
      append_to_chain(store_, kEmbedderChain, {entry_for(ours)}, Sync::now);
    }
    require_same_embedder();
    index_waiting();
    search().update();
  }

 private:
  std::filesystem::path lock_file() const { return store_.folder() / "memory.lock"; }
  Fd lock_log() const { return lock_byte(lock_file(), kLogLock); }
  RunInfo head_of(std::string_view chain) const { return store_.find_run(chain).value_or(RunInfo{}); }

  // Each record of an embedder has an index of its own, so vectors of two models never meet.
  std::filesystem::path folder_for(const RunInfo& embedders) const {
    return store_.folder() / "memory" / (std::string(kIndexFormat) + '-' + to_hex(embedders.hash).substr(0, 16));
  }

  bool unless_unreachable(const std::function<void()>& action) const {
    try {
      action();
      return true;
    } catch (const Error& error) {
      if (error.fault() != Fault::unavailable) throw;
      notice_(std::string("indexing goes on once the embedder answers.  ") + error.what());
      return false;
    }
  }

  // Needs the log's lock.
  void follow_log() {
    const RunInfo embedders = head_of(kEmbedderChain);
    const std::filesystem::path folder = folder_for(embedders);
    if (!index_ || folder != folder_) {
      search_.reset();
      index_.reset();
      recorded_.reset();
      if (embedders.position > 0) recorded_ = embedder_in(store_.record(kEmbedderChain, embedders.position));
      make_folder(folder);
      std::error_code kept;
      for (const auto& other : std::filesystem::directory_iterator(folder.parent_path()))
        if (other.path() != folder && std::filesystem::exists(other.path() / "index.db", kept))
          std::filesystem::remove_all(other.path(), kept);
      index_ = std::make_unique<PassageIndex>(folder);
      folder_ = folder;
    }
    if (const RunInfo chain = head_of(kDocumentChain); !index_->has_followed(chain)) index_->follow(store_, chain);
  }

  void catch_up() {
    if (index_ && folder_ == folder_for(head_of(kEmbedderChain)) && index_->has_followed(head_of(kDocumentChain)))
      return;
    const Fd lock = lock_log();
    follow_log();
  }

  const EmbedderRecord& describe_embedder() {
    if (!embedder_) throw Error(Fault::invalid, "long-term memory needs an embedder");
    if (!ours_) ours_ = {embedder_->name(), embedder_->identity(), embedder_->embed({kProbeText}).front()};
    return *ours_;
  }

  bool is_recorded(const EmbedderRecord& embedder) const {
    return recorded_ && recorded_->identity == embedder.identity && is_same_model(recorded_->probe, embedder.probe);
  }

  void require_same_embedder() {
    const EmbedderRecord& ours = describe_embedder();
    catch_up();
    if (!is_recorded(ours)) record_embedder(ours);
    if (on_accepted_) std::exchange(on_accepted_, nullptr)();
  }

  void record_embedder(const EmbedderRecord& ours) {
    const Fd lock = lock_log();
    follow_log();
    if (is_recorded(ours)) return;
    if (recorded_ && !index_->is_empty())
      throw Error(Fault::conflict,
                  "the embedding model has changed: the memories were embedded by " + recorded_->name + ", and " +
                      ours.name + (ours.name == recorded_->name ? " is no longer that model" : " is another model") +
                      ". Go back to the old one, or run `tercet agent remember --rebuild` with the new one");
    append_to_chain(store_, kEmbedderChain, {entry_for(ours)}, Sync::later);
    follow_log();
  }

  std::vector<Entry> changes_for(std::vector<Document> documents, Remembered& counts) {
    std::set<std::string> sources;
    std::map<std::string, const Document*> latest;
    for (const Document& document : documents) {
      if (!document.source.empty()) sources.insert(document.source);
      latest[document.name] = &document;
    }
    std::vector<Entry> entries;
    for (const std::string& source : sources)
      for (const std::string& name : index_->names_from(source))
        if (!latest.contains(name)) entries.push_back(entry_for(DocumentChange{{name}, true}));
    counts.deleted = std::ssize(entries);
    for (Document& document : documents) {
      if (latest.at(document.name) != &document) continue;
      const PassageIndex::Match match = index_->compare(document);
      if (match == PassageIndex::Match::same) {
        ++counts.unchanged;
        continue;
      }
      ++(match == PassageIndex::Match::absent ? counts.added : counts.replaced);
      entries.push_back(entry_for(DocumentChange{std::move(document)}));
    }
    return entries;
  }

  // A process that is busy with a long list will get to ours too, so nobody waits long for it.
  Fd become_indexer() const {
    for (const auto deadline = Clock::now() + kPatienceWithIndexer;; std::this_thread::sleep_for(5ms))
      if (Fd lock = try_lock_byte(lock_file(), kIndexerLock); lock || Clock::now() > deadline) return lock;
  }

  void index_waiting() {
    const Fd indexer = become_indexer();
    if (!indexer) {
      notice_("another process is indexing; " + std::to_string(index_->count_waiting()) +
              " documents cannot be found yet");
      return;
    }
    try {
      embed_waiting_documents(store_, *index_, *embedder_, notice_);
    } catch (const Error& error) {
      throw Error(error.fault(),
                  std::to_string(index_->count_waiting()) +
                      " documents are in the log and cannot be found yet (see `remember --list`): " + error.what());
    }
  }

  // A document that cannot be embedded must not hide those that were.
  void index_waiting_if_possible() {
    try {
      index_waiting();
    } catch (const Error& error) {
      if (error.fault() == Fault::conflict || error.fault() == Fault::corrupt) throw;
      notice_(error.what());
    }
  }

  PassageSearch& search() {
    if (!search_)
      search_ = std::make_unique<PassageSearch>(*index_, folder_, describe_embedder().probe.size(), notice_);
    return *search_;
  }

  Store& store_;
  std::unique_ptr<Embedder> embedder_;
  Notice notice_;
  std::function<void()> on_accepted_;
  std::mutex mutex_;
  std::optional<EmbedderRecord> ours_;
  std::optional<EmbedderRecord> recorded_;  // what the open index was made with
  std::filesystem::path folder_;
  std::unique_ptr<PassageIndex> index_;
  std::unique_ptr<PassageSearch> search_;
};

LongTermMemory::LongTermMemory(Store& store, std::unique_ptr<Embedder> embedder, Notice notice,
                               std::function<void()> on_accepted)
    : state_(std::make_unique<State>(store, std::move(embedder), std::move(notice), std::move(on_accepted))) {}

LongTermMemory::~LongTermMemory() = default;

Remembered LongTermMemory::remember(std::vector<Document> documents, Sync sync) {
  return state_->remember(std::move(documents), sync);
}

std::int64_t LongTermMemory::forget(const std::vector<std::string>& names) { return state_->forget(names); }
bool LongTermMemory::knows(const std::string& name) { return state_->knows(name); }

std::vector<Recalled> LongTermMemory::recall(std::string_view query, std::size_t count, RecallTimes* times) {
  RecallTimes unused;
  return state_->recall(query, count, times != nullptr ? *times : unused);
}

std::vector<DocumentInfo> LongTermMemory::documents() { return state_->documents(); }
void LongTermMemory::rebuild() { state_->rebuild(); }

}  // namespace tercet::agent
