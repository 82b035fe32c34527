#include "os/unix_socket.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <string>

#include "common/error.h"

namespace tercet::sandbox {
namespace {

Fd open_unix_socket(const std::filesystem::path& path, int type, decltype(connect)* join, const char* step) {
  const Fd folder = open_file(path.parent_path(), O_PATH | O_DIRECTORY);
  sockaddr_un address{.sun_family = AF_UNIX};
  ("/proc/self/fd/" + std::to_string(folder.get()) + "/" + path.filename().string())
      .copy(address.sun_path, sizeof(address.sun_path) - 1);
  Fd end(checked(socket(AF_UNIX, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "create a socket"));
  if (join(end.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) < 0)
    throw_errno(step + path.string());
  checked(fcntl(end.get(), F_SETFL, 0), "make a socket blocking");
  return end;
}

}  // namespace

Fd listen_at(const std::filesystem::path& path, int type) {
  unlink(path.c_str());
  Fd listener = open_unix_socket(path, type, bind, "listen at ");
  checked(chmod(path.c_str(), 0600), "protect a socket");
  checked(listen(listener.get(), 16), "listen");
  return listener;
}

Fd connect_to(const std::filesystem::path& path, int type) {
  return open_unix_socket(path, type, connect, "connect to ");
}

std::pair<Fd, Fd> packet_sockets() {
  std::array<int, 2> ends{};
  checked(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()), "create a pair of sockets");
  return {Fd(ends[0]), Fd(ends[1])};
}

}  // namespace tercet::sandbox
