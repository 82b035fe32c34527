#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace tercet {

using Clock = std::chrono::steady_clock;
using Deadline = Clock::time_point;
inline constexpr Deadline kNoDeadline = Deadline::max();

// Owns a file descriptor.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd) : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(other.release()) {}
  Fd& operator=(Fd&& other) noexcept {
    reset(other.release());
    return *this;
  }
  ~Fd() { reset(); }

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }
  int release() { return std::exchange(fd_, -1); }
  void reset(int fd = -1) noexcept;

 private:
  int fd_ = -1;
};

// Adds O_CLOEXEC. The error names the path.
Fd open_file(const std::filesystem::path& path, int flags, unsigned mode = 0600);
Fd memory_file(const char* name, std::string_view contents = {});
std::uint64_t file_size(int fd);

// These move every byte or throw.
void read_at(int fd, std::span<char> into, std::uint64_t offset);
void write_at(int fd, std::string_view bytes, std::uint64_t offset);
void write_all(int fd, std::string_view bytes);

// Waits for poll(2) events, or for a hang-up. False at the deadline.
bool wait_for(int fd, short events, Deadline deadline);

// For sockets, blocking or not. A deadline or a broken connection throws Fault::unavailable, and never raises SIGPIPE.
void send_all(int socket, std::string_view bytes, Deadline deadline);
std::size_t receive_some(int socket, std::span<char> into, Deadline deadline);  // 0 at the end
void receive_all(int socket, std::span<char> into, Deadline deadline);

std::string read_file(const std::filesystem::path& path);
// After a crash the path holds the old contents or the new.
void replace_file(const std::filesystem::path& path, std::string_view contents, unsigned mode = 0600);
// With its parents. A folder that exists keeps its mode.
void make_folder(const std::filesystem::path& folder, unsigned mode = 0700);
void sync_folder(const std::filesystem::path& folder);

std::string random_bytes(std::size_t count);
std::string to_hex(std::string_view bytes);

}  // namespace tercet
