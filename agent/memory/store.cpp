#include "memory/store.h"

#include <unistd.h>

#include <array>

#include "memory/byte_lock.h"
#include "memory/store_state.h"

namespace tercet::agent {
namespace {

constexpr std::int64_t kApplicationId = 0x54726374;  // "Trct"
constexpr const char* kSchema = R"(
CREATE TABLE runs (
  number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, status TEXT NOT NULL, caller TEXT NOT NULL,
  origin TEXT NOT NULL, fork_position INTEGER NOT NULL, created INTEGER NOT NULL, updated INTEGER NOT NULL,
  position INTEGER NOT NULL, step INTEGER NOT NULL, hash BLOB NOT NULL);
CREATE TABLE titles (run INTEGER PRIMARY KEY, title TEXT NOT NULL);
CREATE TABLE records (
  key INTEGER PRIMARY KEY, step INTEGER NOT NULL, time INTEGER NOT NULL, hash BLOB NOT NULL, kind TEXT NOT NULL,
  body BLOB NOT NULL);
CREATE TABLE outbox (
  number INTEGER PRIMARY KEY AUTOINCREMENT, destination TEXT NOT NULL, priority INTEGER NOT NULL,
  time INTEGER NOT NULL, checksum INTEGER NOT NULL, key TEXT NOT NULL, body BLOB NOT NULL);
CREATE INDEX outbox_order ON outbox (destination, priority, number);
CREATE TABLE inbox (
  number INTEGER PRIMARY KEY, sender TEXT NOT NULL, priority INTEGER NOT NULL, time INTEGER NOT NULL,
  checksum INTEGER NOT NULL, key TEXT NOT NULL, body BLOB NOT NULL, UNIQUE (sender, key));
CREATE TABLE settings (key TEXT PRIMARY KEY, value BLOB NOT NULL) WITHOUT ROWID;
)";

// A record's key and its complement, so that a torn write reads as nothing.
using HeadMark = std::array<std::int64_t, 2>;

std::filesystem::path database_file(const std::filesystem::path& folder) { return folder / "agent.db"; }

}  // namespace

Store::State::State(std::filesystem::path state_folder, Fd opened_head)
    : folder(std::move(state_folder)),
      head(std::move(opened_head)),
      database(database_file(folder), "Restore the state folder from a backup, or start again in a new one") {}

void Store::State::transaction(Sync sync, const std::function<void()>& body) {
  database.transaction(sync, body);
  if (sync == Sync::now) ++durable_commits;
}

void Store::State::note_durable(std::int64_t record_key) const {
  // The mark may lag behind the store, never lead it. So it needs no sync, and a failed write does no harm.
  const HeadMark mark = {record_key, ~record_key};
  [[maybe_unused]] const auto written = pwrite(head.get(), mark.data(), sizeof mark, 0);
}

// SQLite takes a cut, damaged or missing write-ahead log for a crash, and silently drops the commits in it. A run
// resumed from there would repeat its actions.
void Store::State::check_nothing_lost() {
  HeadMark mark{};
  if (pread(head.get(), mark.data(), sizeof mark, 0) != sizeof mark || mark[0] != ~mark[1]) return;
  if (database.integer("PRAGMA user_version") == 0 ||
      database.integer("SELECT count(*) FROM records WHERE key = ?", mark[0]) == 0)
    database.throw_damaged("its latest commits are missing, so a resumed run could repeat an action (delete " +
                           head_file(folder).string() + " to accept that)");
}

void Store::State::create_or_check_schema() {
  const std::int64_t version = database.integer("PRAGMA user_version");
  const bool is_empty = database.integer("SELECT count(*) FROM sqlite_master") == 0;
  if (!is_empty && database.integer("PRAGMA application_id") != kApplicationId)
    throw Error(Fault::corrupt, database.file().string() + " is not a store of tercet agent");
  if (version > kStoreVersion)
    throw Error(Fault::corrupt, database.file().string() + " has format " + std::to_string(version) +
                                    ", from a newer Tercet; this one reads format " + std::to_string(kStoreVersion));
  check_nothing_lost();
  if (!is_empty) return;
  transaction(Sync::now, [&] {
    database.script(kSchema);
    database.script("PRAGMA application_id = " + std::to_string(kApplicationId) +
                    "; PRAGMA user_version = " + std::to_string(kStoreVersion));
    database.execute("INSERT INTO settings VALUES ('.id', ?)", Blob{to_hex(random_bytes(8))});
  });
  sync_folder(folder);
  sync_folder(folder / "..");
}

Store::Store(std::filesystem::path folder, Open open) {
  folder = std::filesystem::absolute(folder);
  if (open == Open::existing && !std::filesystem::exists(database_file(folder)))
    throw Error(Fault::not_found, folder.string() + " holds no agent's state: it has no agent.db");
  make_folder(folder);
  const Fd opening = lock_byte(head_file(folder), 0);
  if (!std::filesystem::exists(database_file(folder))) checked(ftruncate(opening.get(), 0), "start a store");
  state_ = std::make_unique<State>(folder, open_file(head_file(folder), O_RDWR));
  state_->create_or_check_schema();
  state_->id = get(".id").value_or("");
  if (state_->id.empty()) state_->database.throw_damaged("it has no id");
}

Store::~Store() = default;

const std::filesystem::path& Store::folder() const { return state_->folder; }
const std::string& Store::id() const { return state_->id; }
std::int64_t Store::durable_commits() const { return state_->durable_commits; }

void Store::put(std::string_view key, std::string_view value, Sync sync) {
  const std::scoped_lock lock(state_->mutex);
  state_->transaction(sync, [&] { state_->database.execute("REPLACE INTO settings VALUES (?, ?)", key, Blob{value}); });
}

std::optional<std::string> Store::get(std::string_view key) const {
  const std::scoped_lock lock(state_->mutex);
  SqlRows rows = state_->database.query("SELECT value FROM settings WHERE key = ?", key);
  return rows.next() ? std::optional(rows.text(0)) : std::nullopt;
}

std::vector<std::pair<std::string, std::string>> Store::with_prefix(std::string_view prefix) const {
  const std::scoped_lock lock(state_->mutex);
  std::vector<std::pair<std::string, std::string>> found;
  SqlRows rows = state_->database.query("SELECT key, value FROM settings WHERE key >= ? ORDER BY key", prefix);
  while (rows.next() && rows.bytes(0).starts_with(prefix)) found.emplace_back(rows.text(0), rows.text(1));
  return found;
}

}  // namespace tercet::agent
