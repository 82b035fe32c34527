// Runs inside QEMU. One thread maps layers privately over guest memory when the server asks, which is how a snapshot
// is restored without being read, and how pages count as clean again after the next one.
// What the guest frees is cut out of those mappings.
#undef _FORTIFY_SOURCE  // which would define open64 itself
#include "vm/qemu/preload.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdarg>
#include <cstring>

namespace tercet::sandbox {
namespace {

// Layers lie between these, and all that does is the guest's memory.
std::atomic<std::uint64_t> layers_start = UINT64_MAX;
std::atomic<std::uint64_t> layers_end = 0;
// Each may split a mapping in three, and Linux allows a process 65,530. Past this, a freed page reverts to its layer.
std::atomic<std::int64_t> cuts_left = 16384;

void cut_out_of_layers(std::uint64_t start, std::uint64_t end) {
  start = std::max<std::uint64_t>(start, layers_start);
  end = std::min<std::uint64_t>(end, layers_end);
  if (start >= end || cuts_left-- <= 0) return;
  void* address = reinterpret_cast<void*>(start);  // NOLINT(performance-no-int-to-ptr)
  constexpr int kEmpty = MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE | MAP_ANONYMOUS;
  if (mmap(address, end - start, PROT_READ | PROT_WRITE, kEmpty, -1, 0) == MAP_FAILED) cuts_left = 0;
}

int map_over_memory(const MapRequest& request, int file) {
  for (std::uint64_t i = 0; i < request.count; ++i) {
    const MapRequest::Mapping& mapping = request.mappings[i];
    void* address = reinterpret_cast<void*>(mapping.address);  // NOLINT(performance-no-int-to-ptr)
    if (mmap(address, mapping.length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, file,
             static_cast<off_t>(mapping.offset)) == MAP_FAILED)
      return errno;
    layers_start = std::min<std::uint64_t>(layers_start, mapping.address);
    layers_end = std::max<std::uint64_t>(layers_end, mapping.address + mapping.length);
  }
  return 0;
}

// Until the server hangs up. Returns whether it asked us to outlive it.
bool serve(int server) {
  bool outlive = false;
  for (;;) {
    MapRequest request;
    iovec body{&request, sizeof(request)};
    alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(MapRequest::Files))> control{};
    msghdr message{.msg_iov = &body, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = control.size()};
    const ssize_t received = recvmsg(server, &message, MSG_CMSG_CLOEXEC);
    if (received < 0 && errno == EINTR) continue;
    if (received <= 0) return outlive;

    MapRequest::Files files{-1, -1};
    if (const cmsghdr* rights = CMSG_FIRSTHDR(&message))
      std::memcpy(files.data(), CMSG_DATA(rights), rights->cmsg_len - CMSG_LEN(0));
    outlive |= request.count == 0;
    const int error =
        request.bytes() == static_cast<std::size_t>(received) ? map_over_memory(request, files[0]) : EINVAL;
    for (const int file : files) close(file);
    send(server, &error, sizeof(error), MSG_NOSIGNAL);
  }
}

void* serve_each_server(void* /*unused*/) {
  for (bool outlive = false;;) {
    const int server = accept4(kMapperFd, nullptr, nullptr, SOCK_CLOEXEC);
    if (server < 0 && errno == EINTR) continue;
    if (server < 0) _exit(1);
    outlive |= serve(server);
    if (!outlive) _exit(0);
    close(server);
  }
}

[[gnu::constructor]] void start_mapper() {
  prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);      // one touched byte would dirty 2 MiB
  prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);  // under Yama, a restarted server could not read our memory
  static_cast<void>(signal(SIGXFSZ, SIG_IGN));

  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread{};
  if (pthread_create(&thread, nullptr, serve_each_server, nullptr) != 0) _exit(1);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

}  // namespace
}  // namespace tercet::sandbox

// QEMU discards the pages that the guest reports free. With no layer left under them, the next snapshot omits them.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" int madvise(void* address, std::size_t length, int advice) noexcept {
  const auto start = reinterpret_cast<std::uint64_t>(address);
  if (advice == MADV_DONTNEED) tercet::sandbox::cut_out_of_layers(start, start + length);
  return static_cast<int>(syscall(SYS_madvise, address, length, advice));
}

// The server opens /dev/kvm, since QEMU's account may not. Before version 9, QEMU has no option to take it.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name, modernize-avoid-variadic-functions)
extern "C" int open64(const char* path, int flags, ...) {
  if (std::strcmp(path, "/dev/kvm") == 0) return fcntl(tercet::sandbox::kKvmFd, F_DUPFD_CLOEXEC, 0);
  va_list rest;
  va_start(rest, flags);
  const bool has_mode = (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE;
  const mode_t mode = has_mode ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  return openat(AT_FDCWD, path, flags, mode);
}
