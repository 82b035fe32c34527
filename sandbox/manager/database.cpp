#include "manager/database.h"

#include <fcntl.h>
#include <sqlite3.h>
#include <unistd.h>

#include "common/error.h"
#include "common/fd.h"

namespace tercet::sandbox {
namespace {

constexpr off_t kReserveBytes = 4 << 20;

}  // namespace

void Database::Closer::operator()(sqlite3* connection) const { sqlite3_close(connection); }
void Database::Closer::operator()(sqlite3_stmt* statement) const { sqlite3_finalize(statement); }

Database::Database(std::filesystem::path file) : file_(std::move(file)), reserve_(file_.string() + "-reserve") {
  open_file(file_, O_RDWR | O_CREAT);  // only we may read it: it holds tokens
  sqlite3* connection = nullptr;
  const int result = sqlite3_open_v2(file_.c_str(), &connection, SQLITE_OPEN_READWRITE | SQLITE_OPEN_NOMUTEX, nullptr);
  connection_.reset(connection);
  check(result);
  // Exclusive locking needs no shared-memory file, which a full disk would have no room for.
  script(
      "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA foreign_keys = ON; PRAGMA temp_store = "
      "MEMORY");
  restore_reserve();
}

void Database::check(int result) const {
  if (result == SQLITE_OK || result == SQLITE_ROW || result == SQLITE_DONE) return;
  const int cause = sqlite3_system_errno(connection_.get());
  Fault fault = Fault::internal;
  if (result == SQLITE_FULL || (result == SQLITE_IOERR && (cause == ENOSPC || cause == EDQUOT)))
    fault = Fault::no_space;
  if (result == SQLITE_CORRUPT || result == SQLITE_NOTADB) fault = Fault::corrupt;
  throw Error(fault, file_.string() + ": " + sqlite3_errmsg(connection_.get()));
}

void Database::script(const char* sql) { check(sqlite3_exec(connection_.get(), sql, nullptr, nullptr, nullptr)); }

std::vector<Database::Row> Database::query(const char* sql, std::initializer_list<std::string_view> values) {
  auto& kept = statements_[sql];
  if (!kept) {
    sqlite3_stmt* prepared = nullptr;
    check(sqlite3_prepare_v2(connection_.get(), sql, -1, &prepared, nullptr));
    kept.reset(prepared);
  }
  const std::unique_ptr<sqlite3_stmt, decltype(&sqlite3_reset)> statement(kept.get(), sqlite3_reset);
  int position = 0;
  for (const std::string_view value : values)
    check(sqlite3_bind_text64(statement.get(), ++position, value.empty() ? "" : value.data(), value.size(), nullptr,
                              SQLITE_UTF8));

  std::vector<Row> rows;
  int result = SQLITE_OK;
  while ((result = sqlite3_step(statement.get())) == SQLITE_ROW) {
    Row& row = rows.emplace_back();
    for (int column = 0; column < sqlite3_column_count(statement.get()); ++column) {
      const auto* text = reinterpret_cast<const char*>(sqlite3_column_text(statement.get(), column));
      row.emplace_back(text != nullptr ? text : "", sqlite3_column_bytes(statement.get(), column));
    }
  }
  check(result);
  return rows;
}

void Database::attempt(const std::function<void()>& body) {
  query("BEGIN IMMEDIATE");
  try {
    body();
    query("COMMIT");
  } catch (...) {
    sqlite3_exec(connection_.get(), "ROLLBACK", nullptr, nullptr, nullptr);
    throw;
  }
}

void Database::transaction(Sync sync, const std::function<void()>& body) {
  script(sync == Sync::now ? "PRAGMA synchronous = FULL" : "PRAGMA synchronous = NORMAL");
  try {
    attempt(body);
    restore_reserve();
  } catch (const Error& error) {
    if (error.fault() != Fault::no_space) throw;
    unlink(reserve_.c_str());
    has_reserve_ = false;
    // Afterwards the log is written from its start again, in space that it has already.
    sqlite3_wal_checkpoint_v2(connection_.get(), nullptr, SQLITE_CHECKPOINT_RESTART, nullptr, nullptr);
    attempt(body);
  }
}

void Database::restore_reserve() {
  if (has_reserve_) return;
  const Fd reserve(open(reserve_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
  has_reserve_ = reserve && posix_fallocate(reserve.get(), 0, kReserveBytes) == 0;
}

std::int64_t Database::total_changes() const { return sqlite3_total_changes64(connection_.get()); }

}  // namespace tercet::sandbox
