#include "common/fd.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>

#include "common/error.h"

namespace tercet {

void throw_errno(const std::string& step) {
  const int code = errno;
  Fault fault = Fault::internal;
  if (code == ENOSPC || code == EDQUOT) fault = Fault::no_space;
  if (code == EPIPE || code == ECONNRESET || code == ECONNREFUSED) fault = Fault::unavailable;
  throw Error(fault, "cannot " + step + ": " + std::generic_category().message(code));
}

void Fd::reset(int fd) noexcept {
  if (fd_ >= 0) close(fd_);
  fd_ = fd;
}

Fd open_file(const std::filesystem::path& path, int flags, unsigned mode) {
  Fd file(open(path.c_str(), flags | O_CLOEXEC, mode));
  if (!file) throw_errno("open " + path.string());
  return file;
}

Fd memory_file(const char* name, std::string_view contents) {
  Fd file(checked(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING), "create a memory file"));
  write_at(file.get(), contents, 0);
  return file;
}

std::uint64_t file_size(int fd) {
  struct stat status{};
  checked(fstat(fd, &status), "read a file's size");
  return status.st_size;
}

void read_at(int fd, std::span<char> into, std::uint64_t offset) {
  while (!into.empty()) {
    const ssize_t count = pread(fd, into.data(), into.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (checked(count, "read a file") == 0) throw Error(Fault::corrupt, "a file ends too early");
    into = into.subspan(count);
    offset += count;
  }
}

void write_at(int fd, std::string_view bytes, std::uint64_t offset) {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(fd, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    bytes.remove_prefix(checked(count, "write a file"));
    offset += count;
  }
}

void write_all(int fd, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = write(fd, bytes.data(), bytes.size());
    if (count < 0 && errno == EAGAIN)
      wait_for(fd, POLLOUT, kNoDeadline);
    else if (count >= 0 || errno != EINTR)
      bytes.remove_prefix(checked(count, "write"));
  }
}

bool wait_for(int fd, short events, Deadline deadline) {
  pollfd request{fd, events, 0};
  for (;;) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
    const int ready = poll(&request, 1, static_cast<int>(std::clamp<std::int64_t>(left, 0, 3'600'000)));
    if (ready > 0) return true;
    if (ready < 0 && errno != EINTR) throw_errno("poll");
    if (Clock::now() >= deadline) return false;
  }
}

void send_all(int socket, std::string_view bytes, Deadline deadline) {
  while (!bytes.empty()) {
    const ssize_t count = send(socket, bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (count >= 0 || (errno != EAGAIN && errno != EINTR))
      bytes.remove_prefix(checked(count, "send"));
    else if (!wait_for(socket, POLLOUT, deadline))
      throw Error(Fault::unavailable, "the peer did not read in time");
  }
}

std::size_t receive_some(int socket, std::span<char> into, Deadline deadline) {
  for (;;) {
    const ssize_t count = recv(socket, into.data(), into.size(), MSG_DONTWAIT);
    if (count >= 0 || (errno != EAGAIN && errno != EINTR)) return checked(count, "receive");
    if (!wait_for(socket, POLLIN, deadline)) throw Error(Fault::unavailable, "the peer did not answer in time");
  }
}

void receive_all(int socket, std::span<char> into, Deadline deadline) {
  while (!into.empty()) {
    const std::size_t count = receive_some(socket, into, deadline);
    if (count == 0) throw Error(Fault::unavailable, "the peer closed the connection");
    into = into.subspan(count);
  }
}

std::string read_file(const std::filesystem::path& path) {
  const Fd file = open_file(path, O_RDONLY);
  std::string contents;
  std::array<char, 16384> block{};
  for (;;) {
    const ssize_t count = read(file.get(), block.data(), block.size());
    if (count == 0) return contents;
    if (count > 0)
      contents.append(block.data(), count);
    else if (errno != EINTR)
      throw_errno("read " + path.string());
  }
}

void replace_file(const std::filesystem::path& path, std::string_view contents, unsigned mode) {
  const std::filesystem::path draft = path.string() + ".draft-" + to_hex(random_bytes(6));
  try {
    const Fd file = open_file(draft, O_WRONLY | O_CREAT | O_EXCL, mode);
    write_all(file.get(), contents);
    if (fsync(file.get()) < 0 || rename(draft.c_str(), path.c_str()) < 0) throw_errno("write " + path.string());
  } catch (const Error&) {
    unlink(draft.c_str());
    throw;
  }
  sync_folder(std::filesystem::absolute(path).parent_path());
}

void make_folder(const std::filesystem::path& folder, unsigned mode) {
  std::filesystem::path reached;
  for (const std::filesystem::path& part : folder) {
    reached /= part;
    std::error_code ignored;
    if (mkdir(reached.c_str(), mode) == 0) continue;
    const int cause = errno;
    if (std::filesystem::is_directory(reached, ignored)) continue;
    errno = cause;
    throw_errno("create the folder " + reached.string());
  }
}

void sync_folder(const std::filesystem::path& folder) {
  if (fsync(open_file(folder, O_RDONLY | O_DIRECTORY).get()) < 0) throw_errno("sync " + folder.string());
}

std::string random_bytes(std::size_t count) {
  std::string bytes(count, '\0');
  for (std::size_t filled = 0; filled < count;) {
    const ssize_t added = getrandom(bytes.data() + filled, count - filled, 0);
    if (added >= 0 || errno != EINTR) filled += checked(added, "get random bytes");
  }
  return bytes;
}

std::string to_hex(std::string_view bytes) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  for (const unsigned char byte : bytes) text.append({kDigits[byte >> 4], kDigits[byte & 15]});
  return text;
}

}  // namespace tercet
