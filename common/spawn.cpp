#include "common/spawn.h"

#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <sstream>

#include "common/error.h"

namespace tercet {
namespace {

Fd open_process(pid_t pid) { return Fd(static_cast<int>(syscall(SYS_pidfd_open, pid, 0))); }

std::vector<char*> c_strings(const std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (const std::string& text : strings) pointers.push_back(const_cast<char*>(text.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

// The child shares the parent's memory until it executes, so a server with thousands of threads spawns as fast as
// a small one. It may therefore only make system calls, and reports a failure by writing here.
struct Child {
  const Launch& launch;
  std::vector<char*> arguments;
  std::vector<char*> environment;
  std::vector<int> descriptors;
  const char* failed_step = nullptr;
  int error = 0;

  bool place_descriptors() {
    const int count = static_cast<int>(descriptors.size());
    for (int& fd : descriptors) fd = fcntl(fd, F_DUPFD_CLOEXEC, count);  // a failure shows in dup2
    for (int number = 0; number < count; ++number)
      if (dup2(descriptors[number], number) < 0) return false;
    syscall(SYS_close_range, count, ~0U, 0);  // libraries may have opened files without O_CLOEXEC
    return true;
  }

  // glibc's wrappers would change every thread of the parent too.
  static bool become(const Account& account) {
    return syscall(SYS_setgroups, account.other_groups.size(), account.other_groups.data()) == 0 &&
           syscall(SYS_setresgid, account.group, account.group, account.group) == 0 &&
           syscall(SYS_setresuid, account.user, account.user, account.user) == 0;
  }

  const char* execute() {
    if (launch.network_namespace >= 0 && setns(launch.network_namespace, CLONE_NEWNET) < 0)
      return "enter the network namespace of ";
    if (!place_descriptors()) return "pass descriptors to ";
    if (!launch.folder.empty() && chdir(launch.folder.c_str()) < 0) return "enter the folder of ";
    for (const auto& [resource, value] : launch.limits) {
      const rlimit limit{value, value};
      if (setrlimit(resource, &limit) < 0 && errno != EPERM) return "limit ";  // EPERM: ours is lower already
    }
    if (launch.account && !become(*launch.account)) return "drop the privileges of ";
    if (launch.detached ? setsid() < 0 || prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) < 0
                        : prctl(PR_SET_PDEATHSIG, SIGKILL) < 0)
      return "prepare ";
    if (launch.own_session && !launch.detached && setsid() < 0) return "start a session for ";
    for (int number = 1; number < SIGRTMIN; ++number) static_cast<void>(signal(number, SIG_DFL));
    sigset_t none;
    sigemptyset(&none);
    pthread_sigmask(SIG_SETMASK, &none, nullptr);
    execve(launch.program.c_str(), arguments.data(), environment.data());
    return "run ";
  }
};

}  // namespace

Process& Process::operator=(Process&& other) noexcept {
  kill();
  pid_ = other.pid_;
  handle_ = std::move(other.handle_);
  status_ = other.status_;
  return *this;
}

std::optional<Process> Process::adopt(const std::string& identity) {
  pid_t pid = 0;
  std::istringstream(identity) >> pid;
  Process process(pid, open_process(pid));
  try {
    if (process.handle_ && process.identity() == identity && !process.wait(Clock::now())) return process;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it ended in between
  }
  process.handle_.reset();
  return std::nullopt;
}

std::string Process::identity() const {
  const std::string status = read_file("/proc/" + std::to_string(pid_) + "/stat");
  std::istringstream fields(status.substr(status.rfind(')') + 1));
  std::string start_time;
  for (int field = 3; field <= 22; ++field) fields >> start_time;
  return std::to_string(pid_) + " " + start_time + " " + read_file("/proc/sys/kernel/random/boot_id");
}

bool Process::wait(Deadline deadline) {
  if (!handle_) return true;
  if (!wait_for(handle_.get(), POLLIN, deadline)) return false;
  siginfo_t end{};
  if (waitid(P_PIDFD, handle_.get(), &end, WEXITED) == 0)
    status_ = end.si_status + (end.si_code == CLD_EXITED ? 0 : 128);
  return true;
}

void Process::signal(int number) const noexcept { syscall(SYS_pidfd_send_signal, handle_.get(), number, nullptr, 0); }

void Process::kill() noexcept {
  if (!handle_) return;
  signal(SIGKILL);
  pollfd ended{handle_.get(), POLLIN, 0};
  while (poll(&ended, 1, -1) < 0 && errno == EINTR) continue;
  siginfo_t end{};
  waitid(P_PIDFD, handle_.get(), &end, WEXITED);
}

Process spawn(const Launch& launch) {
  Child child{launch, c_strings(launch.arguments), c_strings(launch.environment), launch.descriptors};
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  // NOLINTBEGIN(clang-analyzer-security.insecureAPI.vfork, clang-analyzer-unix.Vfork, bugprone-unsafe-functions)
  const pid_t pid = vfork();
  if (pid == 0) {
    child.failed_step = child.execute();
    child.error = errno;
    _exit(127);
  }
  // NOLINTEND(clang-analyzer-security.insecureAPI.vfork, clang-analyzer-unix.Vfork, bugprone-unsafe-functions)
  const int fork_error = errno;
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  errno = fork_error;
  if (pid < 0) throw_errno("start " + launch.program.string());

  Process process(pid, open_process(pid));
  if (process.handle() < 0) {
    child.failed_step = "watch ";
    child.error = errno;
    ::kill(pid, SIGKILL);
    waitpid(pid, nullptr, 0);
  }
  if (child.failed_step == nullptr) return process;
  errno = child.error;
  throw_errno(child.failed_step + launch.program.string());
}

std::pair<Fd, Fd> make_pipe() {
  std::array<int, 2> ends{};
  checked(pipe2(ends.data(), O_CLOEXEC), "create a pipe");
  return {Fd(ends[0]), Fd(ends[1])};
}

}  // namespace tercet
