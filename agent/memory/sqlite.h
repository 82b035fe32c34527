#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "memory/store.h"

struct sqlite3;
struct sqlite3_stmt;

namespace tercet::agent {

struct Blob {
  std::string_view bytes;
};

class Sqlite;

// The rows of one statement. What was bound to it must outlive the last call of next().
class SqlRows {
 public:
  bool next();
  std::int64_t integer(int column) const;
  std::string_view bytes(int column) const;  // until next()
  std::string text(int column) const { return std::string(bytes(column)); }

 private:
  friend class Sqlite;
  SqlRows(const Sqlite& database, sqlite3_stmt* statement);
  void bind(int position, std::int64_t value);
  void bind(int position, std::string_view value);
  void bind(int position, Blob value);

  const Sqlite* database_;
  std::unique_ptr<sqlite3_stmt, int (*)(sqlite3_stmt*)> statement_;
};

// One connection to a file in WAL mode that other processes may share. For one thread at a time.
class Sqlite {
 public:
  // `remedy` ends each message about damage.
  Sqlite(std::filesystem::path file, std::string remedy);

  // `sql` is a literal: its prepared form is kept under its address.
  template <class... Values>
  SqlRows query(const char* sql, const Values&... values) {
    SqlRows rows(*this, prepared(sql));
    [[maybe_unused]] int position = 0;
    (rows.bind(++position, values), ...);
    return rows;
  }
  // Returns the number of rows changed.
  template <class... Values>
  std::int64_t execute(const char* sql, const Values&... values) {
    query(sql, values...).next();
    return changes();
  }
  // The first column of the first row, or 0.
  template <class... Values>
  std::int64_t integer(const char* sql, const Values&... values) {
    SqlRows rows = query(sql, values...);
    return rows.next() ? rows.integer(0) : 0;
  }
  void script(const std::string& sql);
  void transaction(Sync sync, const std::function<void()>& body);
  void check_integrity();

  [[noreturn]] void throw_damaged(const std::string& what) const;
  const std::filesystem::path& file() const { return file_; }

 private:
  friend class SqlRows;
  struct Closer {
    void operator()(sqlite3* connection) const;
    void operator()(sqlite3_stmt* statement) const;
  };

  sqlite3_stmt* prepared(const char* sql);
  std::int64_t changes() const;
  void check(int result) const;

  std::filesystem::path file_;
  std::string remedy_;
  Sync sync_ = Sync::now;
  std::unique_ptr<sqlite3, Closer> connection_;
  std::map<const char*, std::unique_ptr<sqlite3_stmt, Closer>> statements_;
};

}  // namespace tercet::agent
