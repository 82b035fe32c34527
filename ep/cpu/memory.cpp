#include "transport/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <string>
#include <system_error>

namespace tercet::ep::cpu {
namespace {

[[noreturn]] void fail(int error, const std::string& step, std::size_t bytes) {
  throw std::system_error(error, std::generic_category(),
                          "cannot " + step + " " + std::to_string(bytes) + " bytes of shared memory");
}

}  // namespace

std::size_t granularity() { return static_cast<std::size_t>(sysconf(_SC_PAGESIZE)); }

// A memfd, unlike /dev/shm, has no name to leave behind and no container's 64 MiB limit.
int allocate_shareable(std::size_t bytes) {
  // The kernel would agree to any size, and kill a process when it is used.
  if (bytes / granularity() > static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES))) fail(ENOMEM, "allocate", bytes);
  const int descriptor = memfd_create("tercet-ep", MFD_CLOEXEC);
  if (descriptor < 0) fail(errno, "allocate", bytes);
  if (ftruncate(descriptor, static_cast<off_t>(bytes)) != 0) {
    const int error = errno;
    close(descriptor);
    fail(error, "allocate", bytes);
  }
  return descriptor;
}

Mapping map_shareable(std::size_t bytes, std::span<const int> descriptors) {
  const std::size_t total = bytes * descriptors.size();
  void* range = mmap(nullptr, total, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (range == MAP_FAILED) fail(errno, "map", total);
  Mapping mapping(static_cast<std::byte*>(range), [total](std::byte* start) { munmap(start, total); });
  std::byte* next = mapping.get();
  for (const int descriptor : descriptors) {
    if (mmap(next, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, descriptor, 0) == MAP_FAILED) {
      fail(errno, "map", bytes);
    }
    next += bytes;
  }
  return mapping;
}

}  // namespace tercet::ep::cpu
