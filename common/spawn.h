#pragma once

#include <sys/types.h>

#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "common/fd.h"

namespace tercet {

// Owns a process through a pidfd, so that a reused process id is never signalled. Kills it when destroyed.
class Process {
 public:
  Process() = default;
  Process(pid_t pid, Fd handle) : pid_(pid), handle_(std::move(handle)) {}
  Process(Process&&) noexcept = default;
  Process& operator=(Process&& other) noexcept;
  ~Process() { kill(); }

  // Takes over a process that an earlier program started, if `identity()` still describes a live one.
  static std::optional<Process> adopt(const std::string& identity);
  // The process id with its start time and the host's boot id.
  std::string identity() const;

  pid_t pid() const { return pid_; }
  int handle() const { return handle_.get(); }  // readable once the process has ended
  bool wait(Deadline deadline);                 // whether it has ended
  int status() const { return status_; }        // of a child that has ended; 128 + N after signal N
  void release() { handle_.reset(); }           // leaves it running
  void signal(int number) const noexcept;
  void kill() noexcept;  // returns once it has ended

 private:
  pid_t pid_ = -1;
  Fd handle_;
  int status_ = -1;
};

struct Account {
  uid_t user;
  gid_t group;
  std::vector<gid_t> other_groups{};
};

struct Launch {
  std::filesystem::path program;
  std::vector<std::string> arguments;
  std::vector<std::string> environment;
  std::vector<int> descriptors;  // become 0, 1, 2 and so on; all others are closed
  std::filesystem::path folder{};
  int network_namespace = -1;
  std::optional<Account> account{};
  std::vector<std::pair<int, std::uint64_t>> limits{};  // RLIMIT_*, soft and hard
  // In a session of its own, and unable to gain privileges. Otherwise it dies with the calling thread.
  bool detached = false;
  bool own_session = false;  // out of reach of the terminal's signals, though it still dies with the calling thread
};

Process spawn(const Launch& launch);

std::pair<Fd, Fd> make_pipe();  // the reading end, then the writing end

}  // namespace tercet
