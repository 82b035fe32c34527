#pragma once

#include <fcntl.h>

#include <cerrno>
#include <cstdint>

#include "common/error.h"
#include "common/fd.h"

// Locks on single bytes of one file. Each belongs to an open file, so threads exclude one another as processes do, and
// it ends when the file is closed or its process dies.
namespace tercet::agent {

inline struct flock one_byte(std::int64_t offset) {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = offset, .l_len = 1};
}

// Empty if another holds the lock.
inline Fd try_lock_byte(const std::filesystem::path& file, std::int64_t offset) {
  Fd lock = open_file(file, O_RDWR | O_CREAT);
  auto range = one_byte(offset);
  if (fcntl(lock.get(), F_OFD_SETLK, &range) == 0) return lock;
  if (errno != EAGAIN && errno != EACCES) throw_errno("lock " + file.string());
  return {};
}

inline Fd lock_byte(const std::filesystem::path& file, std::int64_t offset) {
  Fd lock = open_file(file, O_RDWR | O_CREAT);
  auto range = one_byte(offset);
  while (fcntl(lock.get(), F_OFD_SETLKW, &range) < 0)
    if (errno != EINTR) throw_errno("lock " + file.string());
  return lock;
}

inline bool is_byte_locked(int file, std::int64_t offset) {
  auto range = one_byte(offset);
  checked(fcntl(file, F_OFD_GETLK, &range), "test a lock");
  return range.l_type != F_UNLCK;
}

}  // namespace tercet::agent
