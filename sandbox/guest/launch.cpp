#include "guest/launch.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <map>
#include <system_error>

#include "guest/accounts.h"
#include "guest/entries.h"
#include "guest/refusal.h"
#include "guest/text.h"

namespace tercet::sandbox::agent {
namespace {

using Environment = std::map<std::string, std::string>;

[[noreturn]] void refuse_command(const std::string& why) { throw wire::Refusal(wire::Problem::invalid, why); }

Environment environment_for(const wire::StartProcess& start, const User& user) {
  Environment environment{
      {"PATH", wire::kDefaultPath}, {"HOME", user.home}, {"USER", user.name}, {"LOGNAME", user.name}};
  for (const wire::Pairs* layer : {&start.base_environment, &start.command.environment}) {
    for (const auto& [name, value] : *layer) {
      if (name.empty() || name.find('=') != std::string::npos)
        refuse_command("'" + name + "' cannot name an environment variable");
      environment[name] = value;
    }
  }
  const std::vector<std::string>& arguments = start.command.arguments;
  const auto asks_for_login = [](const std::string& word) {
    return word == "-l" || word == "-lc" || word == "--login";
  };
  if (start.command.program.ends_with("sh") && std::ranges::any_of(arguments, asks_for_login))
    environment[kSavedPathVariable] = environment["PATH"];
  return environment;
}

std::string folder_for(const wire::StartProcess& start, const User& user) {
  const std::string asked = start.command.folder.value_or("");
  std::string folder = resolve_path(asked, start.caller, user);
  if (is_folder(folder)) return folder;
  if (!asked.empty()) refuse_command("cwd '" + folder + "' does not exist");
  if (start.caller.folder.empty()) return "/";  // a user without a home
  make_folders(folder, user);                   // as a container runtime does for the image's WorkingDir
  return folder;
}

std::optional<std::string> search_path(const std::string& name, std::string_view path) {
  while (!path.empty()) {
    std::string candidate = std::string(take_until(path, ':')) + "/" + name;
    if (access(candidate.c_str(), X_OK) == 0 && !is_folder(candidate)) return candidate;
  }
  return std::nullopt;
}

// The E2B SDK runs everything through /bin/bash, which many images lack.
std::string shell_in_place_of_bash(const std::string& path) {
  if (auto bash = search_path("bash", path)) return *bash;
  if (auto shell = search_path("sh", "/bin:" + path)) return *shell;
  refuse_command("this image has no shell (neither bash nor sh); start a program directly instead");
}

std::string program_for(const std::string& name, const std::string& path) {
  if (name == "/bin/bash" && access(name.c_str(), F_OK) != 0) return shell_in_place_of_bash(path);
  if (name.find('/') != std::string::npos) return name;
  if (auto found = search_path(name, path)) return *found;
  throw wire::Refusal(wire::Problem::not_found, "cannot run '" + name + "': it is not in PATH (" + path + ")");
}

std::vector<char*> to_pointers(std::vector<std::string>& words) {
  std::vector<char*> pointers;
  for (std::string& word : words) {
    if (word.find('\0') != std::string::npos) refuse_command("an argument or a variable has a NUL byte");
    pointers.push_back(word.data());
  }
  pointers.push_back(nullptr);
  return pointers;
}

// Keeps one end, without blocking, and returns the child's.
Fd pipe_to_child(Fd& ours, bool child_reads, const User& user) {
  std::array<int, 2> ends{};
  checked(pipe2(ends.data(), O_CLOEXEC), "create a pipe");
  ours.reset(ends[child_reads ? 1 : 0]);
  Fd theirs(ends[child_reads ? 0 : 1]);
  fcntl(ours.get(), F_SETFL, O_NONBLOCK);
  // Or the user could not open /dev/stdout.
  if (user.uid != 0) checked(fchown(theirs.get(), user.uid, user.gid), "hand over a pipe");
  return theirs;
}

Fd terminal_to_child(Launched& ours, wire::TerminalSize size, const User& user) {
  ours.out = open_file("/dev/ptmx", O_RDWR | O_NOCTTY | O_NONBLOCK);
  ours.input.reset(checked(fcntl(ours.out.get(), F_DUPFD_CLOEXEC, 0), "share a terminal"));
  int locked = 0;
  checked(ioctl(ours.out.get(), TIOCSPTLCK, &locked), "unlock a terminal");
  resize_terminal(ours.out.get(), size);
  Fd theirs(checked(ioctl(ours.out.get(), TIOCGPTPEER, O_RDWR | O_NOCTTY | O_CLOEXEC), "open a terminal"));
  checked(fchown(theirs.get(), user.uid, static_cast<gid_t>(-1)), "hand over a terminal");
  return theirs;
}

struct ChildPlan {
  const char* program;
  char* const* arguments;
  char* const* environment;
  const char* folder;
  const User* user;
  std::array<int, 3> descriptors;
  bool terminal;
  const char* step = nullptr;  // the one that failed
  int error = 0;
};

// Runs in the agent's memory until exec. The C library's setuid would change all of the agent's threads.
int become_child(void* argument) {
  ChildPlan& plan = *static_cast<ChildPlan*>(argument);
  const auto step = [&](const char* name, long result) {
    if (result >= 0) return;
    plan.step = name;
    plan.error = errno;
    _exit(127);
  };
  setsid();
  for (int target = 0; target < 3; ++target) step("connect", dup2(plan.descriptors[target], target));
  if (plan.terminal) step("give a terminal to", ioctl(0, TIOCSCTTY, 0));
  step("set the groups of", syscall(SYS_setgroups, plan.user->groups.size(), plan.user->groups.data()));
  step("set the group of", syscall(SYS_setgid, plan.user->gid));
  step("set the user of", syscall(SYS_setuid, plan.user->uid));
  step("enter the working folder of", chdir(plan.folder));
  sigset_t none;
  sigemptyset(&none);
  pthread_sigmask(SIG_SETMASK, &none, nullptr);
  step("run", execve(plan.program, plan.arguments, plan.environment));
  return 127;
}

// Like vfork: copying the agent's page tables would cost an emulated guest milliseconds.
pid_t start_child(ChildPlan& plan) {
  alignas(16) std::array<char, 16384> stack;
  const pid_t pid = checked(clone(become_child, stack.end(), CLONE_VM | CLONE_VFORK | SIGCHLD, &plan), "fork");
  if (plan.step == nullptr) return pid;
  throw wire::Refusal(
      plan.error == ENOENT ? wire::Problem::not_found : wire::Problem::invalid,
      "cannot " + std::string(plan.step) + " '" + plan.program + "': " + std::generic_category().message(plan.error));
}

}  // namespace

Launched launch(const wire::StartProcess& start) {
  const User user = Accounts::read().find(start.caller.user);
  const std::string folder = folder_for(start, user);
  const Environment environment = environment_for(start, user);
  const std::string program = program_for(start.command.program, environment.at("PATH"));

  // BusyBox goes by this name, so a stand-in for bash must not be called bash.
  std::vector<std::string> arguments{start.command.program == "/bin/bash" ? program : start.command.program};
  arguments.insert(arguments.end(), start.command.arguments.begin(), start.command.arguments.end());
  std::vector<std::string> variables;
  variables.reserve(environment.size());
  for (const auto& [name, value] : environment) variables.emplace_back(name).append("=").append(value);
  const std::vector<char*> argument_pointers = to_pointers(arguments);
  const std::vector<char*> variable_pointers = to_pointers(variables);

  Launched launched;
  std::array<Fd, 3> theirs;
  ChildPlan plan{program.c_str(), argument_pointers.data(), variable_pointers.data(), folder.c_str(), &user, {}, false};
  if (start.terminal) {
    theirs[0] = terminal_to_child(launched, *start.terminal, user);
    plan.descriptors.fill(theirs[0].get());
    plan.terminal = true;
  } else {
    theirs[0] = start.input ? pipe_to_child(launched.input, true, user) : open_file("/dev/null", O_RDONLY);
    theirs[1] = pipe_to_child(launched.out, false, user);
    theirs[2] = pipe_to_child(launched.error, false, user);
    plan.descriptors = {theirs[0].get(), theirs[1].get(), theirs[2].get()};
  }
  launched.pid = start_child(plan);
  return launched;
}

void resize_terminal(int master, wire::TerminalSize size) {
  const winsize window{size.rows, size.columns, 0, 0};
  checked(ioctl(master, TIOCSWINSZ, &window), "resize a terminal");
}

}  // namespace tercet::sandbox::agent
