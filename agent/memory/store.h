#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/fd.h"

namespace tercet::agent {

inline constexpr int kStoreVersion = 1;
inline constexpr std::size_t kMaxRecordBytes = 256 << 20;

// Every commit survives the process. A synced one also survives the host, as does all that came before it.
enum class Sync : std::uint8_t { now, later };

// What is appended to a run's log. Its meaning is the writer's; it should hold only what is new.
struct Entry {
  std::int64_t step = 0;  // never less than the entry before
  std::string kind;
  std::string body;  // any bytes
};

struct Record : Entry {
  std::int64_t position = 0;  // from 1, without gaps; a fork goes on from its origin's
  std::int64_t time = 0;      // microseconds since 1970
  std::string hash;           // 32 bytes, over the fields above and the hash before
};

struct RunInfo {
  std::string id;
  std::string title;
  std::string status;
  std::string caller;              // the run that delegated to this one
  std::string origin;              // the run that this one was forked from
  std::int64_t fork_position = 0;  // records up to here are the origin's
  std::int64_t created = 0;
  std::int64_t updated = 0;
  std::int64_t position = 0;  // of the last record
  std::int64_t step = 0;
  std::string hash;
};

struct NewRun {
  std::string id;  // empty for a fresh one; otherwise up to 200 of A-Z a-z 0-9 . _ : -
  std::string title;
  std::string status;
  std::string caller;
  std::string origin;  // with fork_position: share that run's records so far, without copying them
  std::int64_t fork_position = 0;
};

struct OutboxMessage {
  std::string destination;
  int priority = 0;  // the lowest goes first
  std::string key;
  std::string body;
  std::int64_t number = 0;  // set by the store; rises, and is never used again
  std::int64_t time = 0;    // set by the store
};

struct OutboxDepth {
  std::string destination;
  int priority = 0;
  std::int64_t messages = 0;
  std::int64_t bytes = 0;
};

struct InboxMessage {
  std::string sender;
  int priority = 0;
  std::string key;
  std::string body;
  std::int64_t number = 0;  // set by the store, in the order of arrival
  std::int64_t time = 0;    // set by the store
};

// What one transaction writes: all of it, or none.
struct Batch {
  std::vector<Entry> entries;
  std::optional<std::string> status;
  std::vector<OutboxMessage> outbox;
  Sync sync = Sync::now;
};

struct Verified {
  std::int64_t runs = 0;
  std::int64_t records = 0;
};

class Store;

// The right to append to one run. It ends with the object or the process. For one thread at a time.
class RunWriter {
 public:
  const RunInfo& info() const { return info_; }
  // After an error nothing was written, and the same batch may be tried again.
  void commit(const Batch& batch);

 private:
  friend class Store;
  RunWriter(Store& store, Fd lock, std::int64_t number, RunInfo info)
      : store_(&store), lock_(std::move(lock)), number_(number), info_(std::move(info)) {}

  Store* store_;
  Fd lock_;
  std::int64_t number_;
  RunInfo info_;
};

// The durable state of the agents in one folder. Any number of threads and processes may share it.
// A full disk is Fault::no_space; damage or a newer format is Fault::corrupt; an unknown run is Fault::not_found.
class Store {
 public:
  enum class Open : std::uint8_t { or_create, existing };
  using Visitor = std::function<void(const Record&)>;

  explicit Store(std::filesystem::path folder, Open open = Open::or_create);
  Store(const Store&) = delete;
  Store& operator=(const Store&) = delete;
  ~Store();

  const std::filesystem::path& folder() const;
  const std::string& id() const;  // random, made with the store

  // Makes the run and writes `first` in one commit. Fault::conflict if the id is taken.
  RunWriter create_run(const NewRun& wanted, const Batch& first = {});
  // Fault::conflict if the run has a live writer, in this process or another.
  RunWriter open_run(std::string_view id);
  bool has_writer(std::string_view id) const;

  std::optional<RunInfo> find_run(std::string_view id) const;
  std::vector<RunInfo> runs() const;  // oldest first, without those whose id starts with '.', which are the runtime's
  // Visits the records after a position, in order, inherited ones too, and checks the chain on the way. Memory stays
  // bounded, and `visit` may call the store.
  void read(std::string_view id, const Visitor& visit, std::int64_t after = 0) const;
  Record record(std::string_view id, std::int64_t position) const;
  // Checks SQLite's structures and every chain.
  Verified verify() const;

  void enqueue(const std::vector<OutboxMessage>& messages);
  // By priority, then by number. At least one message if there is any, whatever its size.
  std::vector<OutboxMessage> outbox(std::string_view destination, std::size_t max_messages,
                                    std::size_t max_bytes = 4 << 20) const;
  // Not synced: after a power cut a message may be sent again, and its receiver knows the key.
  void remove_sent(const std::vector<std::int64_t>& numbers);
  std::vector<OutboxDepth> outbox_depths() const;

  // One synced commit. Returns how many were new: a sender's key counts once.
  std::size_t receive(const std::vector<InboxMessage>& messages);
  std::vector<InboxMessage> inbox(std::int64_t after, std::size_t max_messages) const;

  // Small values outside the chains, such as a link's last state.
  void put(std::string_view key, std::string_view value, Sync sync = Sync::now);
  std::optional<std::string> get(std::string_view key) const;
  std::vector<std::pair<std::string, std::string>> with_prefix(std::string_view prefix) const;

  std::int64_t durable_commits() const;  // the synced commits made through this object

 private:
  friend class RunWriter;
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tercet::agent
