#pragma once

#include <cstdint>
#include <list>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "manager/sandbox_info.h"

namespace tercet::sandbox {

enum class OutputKind : std::uint8_t { out, err, terminal, command, ending };

struct OutputEntry {
  std::int64_t number = 0;
  WallTime at;
  std::uint32_t pid = 0;
  OutputKind kind = OutputKind::out;
  std::string bytes;
};

struct OutputExcerpt {
  std::vector<OutputEntry> entries;
  std::int64_t last = 0;  // what to read after next time
  bool skipped = false;   // some that came before these are gone
};

class OutputLog;

// The memory that logs share. When it runs out, the log that was written longest ago gives up its entries.
struct OutputBudget {
  std::size_t bytes_each = std::size_t{128} << 10;
  std::size_t bytes_in_all = std::size_t{32} << 20;

  std::mutex mutex{};  // guards the logs too
  std::size_t used = 0;
  std::list<OutputLog*> by_age{};

  static OutputBudget& of_process();
};

// The end of what one sandbox's commands have printed. It is kept in memory only. Thread-safe.
class OutputLog {
 public:
  explicit OutputLog(OutputBudget& budget = OutputBudget::of_process());
  OutputLog(const OutputLog&) = delete;
  OutputLog& operator=(const OutputLog&) = delete;
  ~OutputLog();

  OutputExcerpt read(std::optional<std::int64_t> after) const;

  // One client's stream from a process. Of several from the same process, one at a time is recorded.
  class Recorder {
   public:
    Recorder(OutputLog& log, std::uint32_t pid) : log_(log), pid_(pid) {}
    Recorder(const Recorder&) = delete;
    Recorder& operator=(const Recorder&) = delete;
    ~Recorder();

    void add(OutputKind kind, std::string_view bytes);

   private:
    OutputLog& log_;
    std::uint32_t pid_;
    bool chosen_ = false;
  };

 private:
  void append(std::uint32_t pid, OutputKind kind, std::string_view bytes);
  void drop_oldest();

  OutputBudget& budget_;
  std::list<OutputLog*>::iterator place_;  // in the budget, while there are entries
  std::list<OutputEntry> entries_;
  std::set<std::uint32_t> recorded_;
  std::size_t used_ = 0;
  std::int64_t origin_;
  std::int64_t last_;
};

}  // namespace tercet::sandbox
