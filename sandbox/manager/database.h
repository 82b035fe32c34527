#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

struct sqlite3;
struct sqlite3_stmt;

namespace tercet::sandbox {

// Every commit survives the process. Only a synced one also survives the host.
enum class Sync : std::uint8_t { now, later };

// One SQLite file, for one thread at a time. Values go in and come out as text.
class Database {
 public:
  using Row = std::vector<std::string>;

  explicit Database(std::filesystem::path file);

  std::vector<Row> query(const char* sql, std::initializer_list<std::string_view> values = {});
  void script(const char* sql);
  // All or nothing. On a full disk it gives up a reserve of space and tries again, so that rows can still be removed.
  void transaction(Sync sync, const std::function<void()>& body);
  std::int64_t total_changes() const;

 private:
  struct Closer {
    void operator()(sqlite3* connection) const;
    void operator()(sqlite3_stmt* statement) const;
  };

  void check(int result) const;
  void attempt(const std::function<void()>& body);
  void restore_reserve();

  std::filesystem::path file_;
  std::filesystem::path reserve_;
  bool has_reserve_ = false;
  std::unique_ptr<sqlite3, Closer> connection_;
  std::map<std::string, std::unique_ptr<sqlite3_stmt, Closer>, std::less<>> statements_;
};

}  // namespace tercet::sandbox
