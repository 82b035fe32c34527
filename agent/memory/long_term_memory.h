#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "memory/embedder.h"
#include "memory/store.h"

namespace tercet::agent {

inline constexpr std::size_t kMaxDocumentBytes = 64 << 20;
inline constexpr std::size_t kMaxRecalled = 1000;

struct Document {
  std::string name;  // if empty, it is named by its text
  std::string text;
  // The file that it came from. That file's other documents are deleted unless they are given in the same call.
  std::string source{};
};

struct DocumentInfo {
  std::string name;
  std::int64_t bytes = 0;
  std::int64_t passages = 0;
  bool indexed = false;
};

struct Remembered {
  std::int64_t added = 0;
  std::int64_t replaced = 0;
  std::int64_t unchanged = 0;
  std::int64_t deleted = 0;
  std::int64_t waiting = 0;  // safe in the log, and to be indexed by a later call
};

struct Recalled {
  std::string document;
  std::string text;
  float score = 0;  // the cosine of its angle with the query
  std::int64_t line = 1;
};

struct RecallTimes {
  std::chrono::nanoseconds embedding{};
  std::chrono::nanoseconds rest{};
};

// The name that a document gets if it has none.
std::string name_for_text(std::string_view text);

// Documents, found by meaning. They live in the store's log; the index in its folder `memory` follows the log, and is
// made again if it is missing. Threads and processes may share it.
// Once there are documents, another embedder than theirs is Fault::conflict until rebuild() is called with it.
class LongTermMemory {
 public:
  using Notice = std::function<void(const std::string&)>;  // hears of slow work and of repairs

  // Without an embedder it can only list and forget. `on_accepted` is called once, when the embedder has proved to be
  // the memory's own.
  LongTermMemory(Store& store, std::unique_ptr<Embedder> embedder, Notice notice = {},
                 std::function<void()> on_accepted = {});
  LongTermMemory(const LongTermMemory&) = delete;
  LongTermMemory& operator=(const LongTermMemory&) = delete;
  ~LongTermMemory();

  // Adds documents, or replaces those of the same names. Doing it twice is doing it once.
  Remembered remember(std::vector<Document> documents, Sync sync = Sync::now);
  // Each name is a document, a source, or a folder of sources. Returns how many documents went.
  // If one matches nothing it is Fault::not_found, and nothing is deleted.
  std::int64_t forget(const std::vector<std::string>& names);
  bool knows(const std::string& name);  // whether forget would find it
  // The best passages first. One that several documents share counts once, under the latest.
  std::vector<Recalled> recall(std::string_view query, std::size_t count, RecallTimes* times = nullptr);
  std::vector<DocumentInfo> documents();
  // Embeds the log's documents afresh, with this embedder.
  void rebuild();

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace tercet::agent
