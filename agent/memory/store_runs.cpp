// The store's runs and their chained records.
#include <algorithm>
#include <ranges>

#include "memory/byte_lock.h"
#include "memory/chain.h"
#include "memory/store_state.h"

namespace tercet::agent {
namespace {

constexpr std::int64_t kMaxPosition = 0xffff'ffff;
constexpr std::size_t kMaxRunId = 200;
constexpr std::size_t kPageRecords = 256;
constexpr std::size_t kPageBytes = 1 << 20;

std::int64_t record_key(std::int64_t run, std::int64_t position) { return run << 32 | position; }
std::int64_t lock_offset(std::string_view run) { return 1 + short_hash(run) / 2; }

void check_run_id(const std::string& id) {
  constexpr std::string_view kAllowed = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789._:-";
  if (id.size() > kMaxRunId || id.find_first_not_of(kAllowed) != std::string::npos)
    throw Error(Fault::invalid,
                "a run's id is up to 200 letters, digits and . _ : -, not \"" + id.substr(0, 220) + '"');
}

Fd lock_run(const std::filesystem::path& folder, std::string_view id) {
  Fd lock = try_lock_byte(head_file(folder), lock_offset(id));
  if (!lock) throw Error(Fault::conflict, "run " + std::string(id) + " is already running");
  return lock;
}

// From all columns of `runs`, then the title.
StoredRun read_run(const SqlRows& row) {
  return {row.integer(0),
          {.id = row.text(1),
           .title = row.text(11),
           .status = row.text(2),
           .caller = row.text(3),
           .origin = row.text(4),
           .fork_position = row.integer(5),
           .created = row.integer(6),
           .updated = row.integer(7),
           .position = row.integer(8),
           .step = row.integer(9),
           .hash = row.text(10)}};
}

// As many of a run's own records from `first` to `last` as make a page, and at least one.
std::vector<Record> read_page(Sqlite& database, const StoredRun& run, std::int64_t first, std::int64_t last) {
  SqlRows rows = database.query("SELECT * FROM records WHERE key BETWEEN ? AND ? ORDER BY key",
                                record_key(run.number, first), record_key(run.number, last));
  std::vector<Record> page;
  std::size_t bytes = 0;
  for (std::int64_t position = first; position <= last && page.size() < kPageRecords && bytes < kPageBytes;
       ++position) {
    if (!rows.next() || rows.integer(0) != record_key(run.number, position))
      database.throw_damaged("record " + std::to_string(position) + " of run " + run.info.id + " is missing");
    page.push_back({{rows.integer(1), rows.text(4), rows.text(5)}, position, rows.integer(2), rows.text(3)});
    bytes += page.back().body.size();
  }
  return page;
}

void check_link(const Sqlite& database, std::string_view run, std::string_view previous, const Record& record) {
  if (chain_next(previous, record.position, record.time, record) != record.hash)
    database.throw_damaged("record " + std::to_string(record.position) + " of run " + std::string(run) +
                           " does not match its hash");
}

}  // namespace

std::optional<StoredRun> Store::State::find(std::string_view run) {
  SqlRows rows = database.query("SELECT runs.*, title FROM runs LEFT JOIN titles ON run = number WHERE id = ?", run);
  return rows.next() ? std::optional(read_run(rows)) : std::nullopt;
}

StoredRun Store::State::require(std::string_view run) {
  if (auto found = find(run)) return std::move(*found);
  throw Error(Fault::not_found, "there is no run " + std::string(run) + " in " + folder.string());
}

StoredRun Store::State::origin_of(const StoredRun& fork) {
  auto origin = find(fork.info.origin);
  if (!origin || origin->number >= fork.number)
    database.throw_damaged("the run that " + fork.info.id + " was forked from is missing");
  return std::move(*origin);
}

Record Store::State::record_at(StoredRun run, std::int64_t position) {
  if (position < 1 || position > run.info.position)
    throw Error(Fault::not_found, "run " + run.info.id + " has no record " + std::to_string(position));
  while (position <= run.info.fork_position) run = origin_of(run);
  return std::move(read_page(database, run, position, position).front());
}

std::string Store::State::hash_at(StoredRun run, std::int64_t position) {
  if (position > 0) return record_at(std::move(run), position).hash;
  while (run.info.fork_position > 0) run = origin_of(run);
  return chain_start(run.info.id);
}

void Store::State::write(StoredRun& run, const Batch& batch) {
  RunInfo& info = run.info;
  const std::int64_t expected = info.position;
  info.updated = now_in_microseconds();
  for (const Entry& entry : batch.entries) {
    if (entry.body.size() > kMaxRecordBytes) throw Error(Fault::invalid, "a record cannot be larger than 256 MiB");
    if (entry.step < info.step) throw Error(Fault::internal, "the steps of run " + info.id + " would go backwards");
    if (info.position == kMaxPosition) throw Error(Fault::invalid, "run " + info.id + " cannot take more records");
    info.hash = chain_next(info.hash, ++info.position, info.updated, entry);
    info.step = entry.step;
    if (database.execute("INSERT INTO records VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
                         record_key(run.number, info.position), entry.step, info.updated, Blob{info.hash}, entry.kind,
                         Blob{entry.body}) == 0)
      throw Error(Fault::conflict, "another program has written to run " + info.id);
  }
  if (batch.status) info.status = *batch.status;
  if (database.execute(
          "UPDATE runs SET status = ?, updated = ?, position = ?, step = ?, hash = ? WHERE number = ? AND position = ?",
          info.status, info.updated, info.position, info.step, Blob{info.hash}, run.number, expected) == 0)
    throw Error(Fault::conflict, "another program has written to run " + info.id);
  add_to_outbox(batch.outbox);
}

void RunWriter::commit(const Batch& batch) {
  Store::State& state = *store_->state_;
  const std::scoped_lock lock(state.mutex);
  StoredRun run{number_, info_};
  state.transaction(batch.sync, [&] { state.write(run, batch); });
  info_ = std::move(run.info);
  if (batch.sync == Sync::now && !batch.entries.empty()) state.note_durable(record_key(number_, info_.position));
}

RunWriter Store::create_run(const NewRun& wanted, const Batch& first) {
  const std::string id = wanted.id.empty() ? to_hex(random_bytes(6)) : wanted.id;
  check_run_id(id);
  Fd writer = lock_run(folder(), id);
  StoredRun run{0, {id, wanted.title, wanted.status, wanted.caller, wanted.origin, 0, now_in_microseconds()}};
  RunInfo& info = run.info;
  info.hash = chain_start(id);
  if (!wanted.origin.empty()) {
    const Record last_shared = record(wanted.origin, wanted.fork_position);
    info.position = info.fork_position = last_shared.position;
    info.step = last_shared.step;
    info.hash = last_shared.hash;
  }

  const std::scoped_lock lock(state_->mutex);
  state_->transaction(first.sync, [&] {
    Sqlite& database = state_->database;
    if (state_->find(id)) throw Error(Fault::conflict, "there is already a run " + id);
    run.number = database.integer("SELECT max(number) FROM runs") + 1;
    database.execute("INSERT INTO runs VALUES (?, ?, '', ?, ?, ?, ?, 0, ?, 0, '')", run.number, id, info.caller,
                     info.origin, info.fork_position, info.created, info.position);
    database.execute("INSERT INTO titles VALUES (?, ?)", run.number, info.title);
    state_->write(run, first);
  });
  if (first.sync == Sync::now && !first.entries.empty()) state_->note_durable(record_key(run.number, info.position));
  return {*this, std::move(writer), run.number, std::move(info)};
}

RunWriter Store::open_run(std::string_view id) {
  Fd writer = lock_run(folder(), id);
  const std::scoped_lock lock(state_->mutex);
  StoredRun run = state_->require(id);
  return {*this, std::move(writer), run.number, std::move(run.info)};
}

bool Store::has_writer(std::string_view id) const { return is_byte_locked(state_->head.get(), lock_offset(id)); }

std::optional<RunInfo> Store::find_run(std::string_view id) const {
  const std::scoped_lock lock(state_->mutex);
  auto run = state_->find(id);
  return run ? std::optional(std::move(run->info)) : std::nullopt;
}

std::vector<RunInfo> Store::runs() const {
  const std::scoped_lock lock(state_->mutex);
  SqlRows rows = state_->database.query(
      "SELECT runs.*, title FROM runs LEFT JOIN titles ON run = number WHERE id NOT LIKE '.%' ORDER BY number");
  std::vector<RunInfo> found;
  while (rows.next()) found.push_back(read_run(rows).info);
  return found;
}

Record Store::record(std::string_view id, std::int64_t position) const {
  const std::scoped_lock lock(state_->mutex);
  const StoredRun run = state_->require(id);
  Record found = state_->record_at(run, position);
  check_link(state_->database, id, state_->hash_at(run, position - 1), found);
  return found;
}

void Store::read(std::string_view id, const Visitor& visit, std::int64_t after) const {
  std::unique_lock lock(state_->mutex);
  std::vector<StoredRun> lineage = {state_->require(id)};
  const RunInfo head = lineage.front().info;
  std::int64_t position = std::max<std::int64_t>(0, std::min(after, head.position));
  std::string hash = state_->hash_at(lineage.front(), position);
  while (lineage.back().info.fork_position > position) {
    const RunInfo& fork = lineage.back().info;
    StoredRun origin = state_->origin_of(lineage.back());
    origin.info.position = std::min(fork.fork_position, fork.position);  // as much of it as is inherited
    lineage.push_back(std::move(origin));
  }

  for (const StoredRun& run : std::views::reverse(lineage)) {
    while (position < run.info.position) {
      const std::vector<Record> page = read_page(state_->database, run, position + 1, run.info.position);
      lock.unlock();
      for (const Record& record : page) {
        check_link(state_->database, run.info.id, hash, record);
        hash = record.hash;
        position = record.position;
        visit(record);
      }
      lock.lock();
    }
  }
  if (hash != head.hash) state_->database.throw_damaged("the log of run " + head.id + " does not end where it should");
}

Verified Store::verify() const {
  std::vector<RunInfo> all;
  {
    const std::scoped_lock lock(state_->mutex);
    Sqlite& database = state_->database;
    database.check_integrity();
    if (database.integer(
            "SELECT (SELECT count(*) FROM records) > (SELECT total(position - fork_position) FROM runs)") != 0)
      database.throw_damaged("it holds records that belong to no run");
    for (SqlRows rows = database.query("SELECT *, '' FROM runs ORDER BY number"); rows.next();)
      all.push_back(read_run(rows).info);
  }
  Verified verified;
  for (const RunInfo& run : all) {
    read(run.id, [&](const Record&) { ++verified.records; }, run.fork_position);
    verified.runs += run.id.starts_with('.') ? 0 : 1;
  }
  return verified;
}

}  // namespace tercet::agent
