#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <stop_token>
#include <string_view>
#include <thread>
#include <vector>

#include "common/error.h"
#include "common/fd.h"

namespace tercet::sandbox {

// One file of a fixed size, served over FUSE by one thread. While somebody holds the connection, the file outlasts
// this process: its users wait, and the next ServedFile goes on with the very request that was in hand.
//
// libfuse cannot do that. It takes up no connection that has been initialised, and reads requests into memory that dies
// with the process.
class ServedFile {
 public:
  struct Contents {
    std::uint64_t size = 0;
    std::uint64_t writable_size = size;
    std::function<void(std::span<char> into, std::uint64_t start, const std::stop_token& stop)> read{};
    // Without it the file never changes, and the kernel caches it. It may be called twice for one write.
    std::function<void(std::string_view bytes, std::uint64_t start)> write{};
    bool patient = false;  // tries again after Fault::no_space and Fault::unavailable, instead of failing
  };

  struct Connection {
    Fd device;
    Fd journal;  // shared memory, into which the kernel copies each request
  };

  explicit ServedFile(Contents contents, std::optional<Connection> adopted = std::nullopt);
  ServedFile(const ServedFile&) = delete;
  ServedFile& operator=(const ServedFile&) = delete;
  ~ServedFile();

  const Connection& connection() const { return connection_; }
  // A detached mount whose root is the file. All of them share one page cache.
  Fd mount() const;

  std::optional<Error> obstacle() const;                // what a request is waiting for
  void lose_patience() { impatience_.request_stop(); }  // the request then fails

 private:
  using Unmap = void (*)(char*);

  void serve() noexcept;
  void answer();
  std::size_t perform(std::uint32_t opcode, const char* arguments, char* result);
  void persist(const std::function<void()>& transfer);

  const Contents contents_;
  Connection connection_;
  Fd anchor_;  // a mount that keeps the file system alive between its users
  Fd stop_;
  std::unique_ptr<char, Unmap> request_;
  std::vector<char> reply_;
  std::stop_source impatience_;
  mutable std::mutex mutex_;
  std::optional<Error> obstacle_;
  Deadline overdue_at_ = kNoDeadline;  // of the transfer that is under way
  std::thread thread_;
};

}  // namespace tercet::sandbox
