#pragma once

#include <fcntl.h>

#include <cerrno>
#include <string>

#include "common/fd.h"

// A hold keeps a file from being evicted. It is a lock on an open file description, which a mapping keeps open: so it
// lasts while a VMM maps the file, whatever becomes of the server that took it.
namespace tercet::sandbox {

// The same file, wherever it now is, under a description of its own.
inline Fd reopen_file(int file, int flags) { return open_file("/proc/self/fd/" + std::to_string(file), flags); }

// A failure does no harm: where there are no locks, exclude_holds() fails too.
inline void hold_file(int file) {
  const struct flock whole{.l_type = F_RDLCK};
  while (fcntl(file, F_OFD_SETLKW, &whole) < 0 && errno == EINTR) continue;
}

// False if there is a hold. Otherwise new ones wait until `writer` is closed.
inline bool exclude_holds(int writer) {
  const struct flock whole{.l_type = F_WRLCK};
  return fcntl(writer, F_OFD_SETLK, &whole) == 0;
}

inline bool is_held_elsewhere(int file) {
  struct flock whole{.l_type = F_WRLCK};
  return fcntl(file, F_OFD_GETLK, &whole) == 0 && whole.l_type != F_UNLCK;
}

}  // namespace tercet::sandbox
