// tercet-keeper JAIL JAILER ARGUMENT...: one small process beside each Firecracker, which can load no code of ours.
// It starts the jailer, ends the VMM with the server unless told otherwise, and holds descriptors for the next server.
#include "vm/firecracker/keeper.h"

#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>

#include "os/descriptor_passing.h"

namespace tercet::sandbox {
namespace {

// The jailer leaves Firecracker only the standard descriptors. Its input is a socket whose other end the keeper holds,
// and the kernel kills it when that closes. So no VMM runs on without its files or its tether.
bool die_with(int lifeline) {
  return dup2(lifeline, STDIN_FILENO) == 0 && fcntl(STDIN_FILENO, F_SETOWN, getpid()) == 0 &&
         fcntl(STDIN_FILENO, F_SETSIG, SIGKILL) == 0 && fcntl(STDIN_FILENO, F_SETFL, O_NONBLOCK | O_ASYNC) == 0;
}

// The jail is mounted in a namespace that ends with the VMM, so nothing stays mounted on the host.
[[noreturn]] void become_jailer(int lifeline, const char* jail, char** arguments) {
  constexpr unsigned kFromDescriptor = 4;  // MOVE_MOUNT_F_EMPTY_PATH, which older C libraries lack
  if (die_with(lifeline) && setsid() >= 0 && unshare(CLONE_NEWNS) == 0 &&
      mount(nullptr, "/", nullptr, MS_SLAVE | MS_REC, nullptr) == 0 &&
      syscall(SYS_move_mount, kKeptJail, "", AT_FDCWD, jail, kFromDescriptor) == 0 &&
      syscall(SYS_close_range, kKeeperProgram, ~0U, 0) == 0)
    execv(arguments[0], arguments);  // NOLINT(clang-analyzer-optin.taint.GenericTaint): the server names it
  std::perror("cannot run the jailer");
  _exit(127);
}

void keep_until_end(int vmm) {
  std::array<pollfd, 2> watched{{{vmm, POLLIN, 0}, {kKeeperSocket, POLLIN, 0}}};
  for (bool outlive = false; watched[0].revents == 0;) {
    if (poll(watched.data(), watched.size(), -1) <= 0 || watched[1].revents == 0) continue;
    Parcel parcel;
    if (!receive_parcel(kKeeperSocket, parcel)) {
      if (!outlive) return;
      watched[1].fd = -1;
    } else if (parcel.label == kOutliveServer) {
      outlive = true;
    } else {
      dup2(parcel.descriptor, parcel.label);
      close(parcel.descriptor);
    }
  }
}

}  // namespace
}  // namespace tercet::sandbox

int main(int count, char** arguments) {
  namespace sandbox = tercet::sandbox;
  std::array<int, 2> lifeline{};
  if (count < 3 || socketpair(AF_UNIX, SOCK_STREAM, 0, lifeline.data()) < 0) return 2;
  int vmm = -1;
  // As the server's child, which collects its status.
  const auto pid = static_cast<pid_t>(syscall(SYS_clone, CLONE_PARENT | CLONE_PIDFD | SIGCHLD, 0, &vmm, 0, 0));
  if (pid == 0) sandbox::become_jailer(lifeline[0], arguments[1], arguments + 2);
  if (pid < 0) {
    std::perror("cannot start the jailer");
    return 1;
  }
  prctl(PR_SET_NAME, "tercet-keeper");
  send(sandbox::kKeeperSocket, &pid, sizeof(pid), MSG_NOSIGNAL);
  sandbox::keep_until_end(vmm);
  syscall(SYS_pidfd_send_signal, vmm, SIGKILL, nullptr, 0);  // it may have closed its input
  return 0;
}
