#pragma once

#include <atomic>
#include <chrono>
#include <mutex>

#include "memory/sqlite.h"
#include "memory/store.h"

namespace tercet::agent {

inline std::int64_t now_in_microseconds() {
  const auto since_1970 = std::chrono::system_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::microseconds>(since_1970).count();
}

// A run's row. Its records have the keys number * 2^32 + position, so that appending touches a single tree.
struct StoredRun {
  std::int64_t number = 0;
  RunInfo info;
};

// What the store's source files share. All but the constructor need `mutex`.
struct Store::State {
  State(std::filesystem::path state_folder, Fd opened_head);

  void transaction(Sync sync, const std::function<void()>& body);
  void note_durable(std::int64_t record_key) const;
  void check_nothing_lost();
  void create_or_check_schema();

  std::optional<StoredRun> find(std::string_view run);
  StoredRun require(std::string_view run);
  StoredRun origin_of(const StoredRun& fork);
  Record record_at(StoredRun run, std::int64_t position);
  std::string hash_at(StoredRun run, std::int64_t position);
  void write(StoredRun& run, const Batch& batch);
  void add_to_outbox(const std::vector<OutboxMessage>& messages);

  const std::filesystem::path folder;
  const Fd head;
  std::string id;
  std::mutex mutex;
  Sqlite database;
  std::atomic<std::int64_t> durable_commits = 0;
};

// Holds the key of the last synced record, and carries the runs' locks.
inline std::filesystem::path head_file(const std::filesystem::path& folder) { return folder / "agent.db-head"; }

}  // namespace tercet::agent
