#include "memory/sqlite.h"

#include <sqlite3.h>
#include <sys/stat.h>

#include <cerrno>
#include <system_error>

#include "common/error.h"

namespace tercet::agent {
namespace {

constexpr int kBusyMilliseconds = 60'000;

bool has_no_room(const std::filesystem::path& file) {
  std::error_code unknown;
  return std::filesystem::space(file.parent_path(), unknown).available < (64 << 10);
}

}  // namespace

SqlRows::SqlRows(const Sqlite& database, sqlite3_stmt* statement)
    : database_(&database), statement_(statement, sqlite3_reset) {}

void SqlRows::bind(int position, std::int64_t value) {
  database_->check(sqlite3_bind_int64(statement_.get(), position, value));
}

void SqlRows::bind(int position, std::string_view value) {
  database_->check(sqlite3_bind_text64(statement_.get(), position, value.empty() ? "" : value.data(), value.size(),
                                       nullptr, SQLITE_UTF8));
}

void SqlRows::bind(int position, Blob value) {
  database_->check(sqlite3_bind_blob64(statement_.get(), position, value.bytes.empty() ? "" : value.bytes.data(),
                                       value.bytes.size(), nullptr));
}

bool SqlRows::next() {
  errno = 0;
  const int result = sqlite3_step(statement_.get());
  database_->check(result);
  return result == SQLITE_ROW;
}

std::int64_t SqlRows::integer(int column) const { return sqlite3_column_int64(statement_.get(), column); }

std::string_view SqlRows::bytes(int column) const {
  const auto* data = static_cast<const char*>(sqlite3_column_blob(statement_.get(), column));
  return {data, static_cast<std::size_t>(sqlite3_column_bytes(statement_.get(), column))};
}

void Sqlite::Closer::operator()(sqlite3* connection) const { sqlite3_close(connection); }
void Sqlite::Closer::operator()(sqlite3_stmt* statement) const { sqlite3_finalize(statement); }

Sqlite::Sqlite(std::filesystem::path file, std::string remedy) : file_(std::move(file)), remedy_(std::move(remedy)) {
  // Only its owner may read it. Closing a descriptor from open(2) would drop this process's other locks on the file.
  if (mknod(file_.c_str(), S_IFREG | 0600, 0) < 0 && errno != EEXIST && errno != EPERM)
    throw_errno("create " + file_.string());
  sqlite3* connection = nullptr;
  const int result = sqlite3_open_v2(file_.c_str(), &connection,
                                     SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE | SQLITE_OPEN_NOMUTEX, nullptr);
  connection_.reset(connection);
  check(result);
  sqlite3_busy_timeout(connection, kBusyMilliseconds);
  script(
      "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA temp_store = MEMORY;"
      "PRAGMA journal_size_limit = 8388608; PRAGMA cell_size_check = ON");
}

void Sqlite::throw_damaged(const std::string& what) const {
  throw Error(Fault::corrupt, file_.string() + " is damaged: " + what + ". " + remedy_);
}

void Sqlite::check(int result) const {
  if (result == SQLITE_OK || result == SQLITE_ROW || result == SQLITE_DONE) return;
  const int last_errno = errno;
  std::string what = sqlite3_errmsg(connection_.get());
  // The statements are fixed, so a plain error means that a table is not as it was made.
  if (result == SQLITE_CORRUPT || result == SQLITE_NOTADB || result == SQLITE_ERROR) throw_damaged(what);
  const bool from_system = result == SQLITE_IOERR || result == SQLITE_CANTOPEN;
  // SQLite does not keep the cause of a failed commit.
  const int cause = from_system ? last_errno : 0;
  if (result == SQLITE_FULL || cause == ENOSPC || cause == EDQUOT || cause == EFBIG ||
      (from_system && has_no_room(file_)))
    throw Error(Fault::no_space, "cannot write " + file_.string() +
                                     ": the disk is full. What was committed is safe; free some space and try again");
  if (result == SQLITE_BUSY)
    throw Error(Fault::conflict, "another program has kept " + file_.string() + " locked for a minute");
  if (cause != 0) what += " (" + std::generic_category().message(cause) + ")";
  throw Error(Fault::internal, "cannot use " + file_.string() + ": " + what);
}

sqlite3_stmt* Sqlite::prepared(const char* sql) {
  auto& kept = statements_[sql];
  if (!kept) {
    sqlite3_stmt* statement = nullptr;
    check(sqlite3_prepare_v3(connection_.get(), sql, -1, SQLITE_PREPARE_PERSISTENT, &statement, nullptr));
    kept.reset(statement);
  }
  return kept.get();
}

std::int64_t Sqlite::changes() const { return sqlite3_changes(connection_.get()); }

void Sqlite::script(const std::string& sql) {
  check(sqlite3_exec(connection_.get(), sql.c_str(), nullptr, nullptr, nullptr));
}

void Sqlite::transaction(Sync sync, const std::function<void()>& body) {
  if (sync != sync_) {
    script(sync == Sync::now ? "PRAGMA synchronous = FULL" : "PRAGMA synchronous = NORMAL");
    sync_ = sync;
  }
  execute("BEGIN IMMEDIATE");
  try {
    body();
    execute("COMMIT");
  } catch (...) {
    sqlite3_exec(connection_.get(), "ROLLBACK", nullptr, nullptr, nullptr);
    throw;
  }
}

void Sqlite::check_integrity() {
  SqlRows rows = query("PRAGMA integrity_check(1)");
  if (rows.next() && rows.bytes(0) != "ok") throw_damaged(rows.text(0));
}

}  // namespace tercet::agent
