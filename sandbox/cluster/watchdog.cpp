#include "cluster/watchdog.h"

#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <fstream>

#include "os/tether.h"
#include "os/unix_socket.h"
#include "vm/machine_folder.h"

namespace tercet::sandbox {
namespace {

// The server sends a deadline, and gets it back once it holds. The digit is the version of that exchange.
constexpr const char* kWatchdogSocket = "watchdog1";
using DeadlineBytes = std::array<char, sizeof(Uptime)>;

constexpr int kWatchdogListener = 3;
constexpr int kWatchdogTether = 4;
constexpr std::chrono::milliseconds kWatchdogTick{100};
constexpr std::chrono::seconds kWatchdogLimit{10};

std::size_t signal_vmms(const std::filesystem::path& state, int signal) {
  return for_each_vmm(state, [signal](const std::string& /*machine*/, const Process& vmm) { vmm.signal(signal); });
}

// Stirring the tether stops every VMM that holds it in one call, and without the host's disk.
void freeze_vmms(const std::filesystem::path& state) {
  char byte = 0;
  if (write(kWatchdogTether, &byte, 1) == 1) std::ignore = read(kWatchdogTether, &byte, 1);
  signal_vmms(state, SIGSTOP);
}

}  // namespace

Uptime host_uptime() {
  timespec now{};
  clock_gettime(CLOCK_BOOTTIME, &now);
  return std::chrono::seconds(now.tv_sec) + Uptime(now.tv_nsec);
}

std::size_t for_each_vmm(const std::filesystem::path& state,
                         const std::function<void(const std::string&, Process&)>& visit) {
  std::size_t count = 0;
  std::error_code missing;
  for (const auto& folder : std::filesystem::directory_iterator(state / "machines", missing)) {
    try {
      std::optional<Occupant> occupant = occupant_of(folder.path());
      if (!occupant) continue;
      ++count;
      visit(folder.path().filename(), occupant->process);
      occupant->process.release();
    } catch (const std::exception& error) {
      spdlog::debug("a machine has just gone: {}", error.what());
    }
  }
  return count;
}

Watchdog::Watchdog(std::filesystem::path state) : state_(std::move(state)) {
  if (mkfifo(tether_path(state_).c_str(), 0600) < 0 && errno != EEXIST) throw_errno("make the VMMs' tether");
  tether_ = open_file(tether_path(state_), O_RDWR | O_NONBLOCK);
}

void Watchdog::connect() {
  try {
    socket_ = connect_to(state_ / kWatchdogSocket, SOCK_SEQPACKET);
    return;
  } catch (const Error& error) {
    spdlog::debug("no watchdog runs: {}", error.what());
  }
  const Fd listener = listen_at(state_ / kWatchdogSocket, SOCK_SEQPACKET);
  const Fd nothing = open_file("/dev/null", O_RDWR);
  socket_ = connect_to(state_ / kWatchdogSocket, SOCK_SEQPACKET);
  child_ = spawn({.program = "/proc/self/exe",
                  .arguments = {"tercet-watchdog", "watchdog", state_},
                  .descriptors = {nothing.get(), nothing.get(), nothing.get(), listener.get(), tether_.get()},
                  .folder = "/",
                  .detached = true});
}

void Watchdog::replace_if_dead() {
  if (!socket_ || wait_for(socket_.get(), POLLIN, Clock::now())) allow_until(deadline_);  // it says nothing unasked
}

void Watchdog::allow_until(Uptime deadline) {
  deadline_ = deadline;
  auto bytes = std::bit_cast<DeadlineBytes>(deadline);
  for (int attempt = 1;; ++attempt) {
    try {
      if (!socket_) connect();
      send_all(socket_.get(), {bytes.data(), bytes.size()}, Clock::now() + kWatchdogLimit);
      receive_all(socket_.get(), bytes, Clock::now() + kWatchdogLimit);
      return;
    } catch (const Error& error) {
      socket_.reset();
      if (attempt == 3) throw Error(Fault::unavailable, std::string("the watchdog does not answer: ") + error.what());
      spdlog::warn("the watchdog is gone, so another is started");
      child_.kill();
    }
  }
}

void run_watchdog(const std::filesystem::path& state) {
  prctl(PR_SET_NAME, "tercet-watchdog");
  setpriority(PRIO_PROCESS, 0, -20);  // these two need root
  std::ofstream("/proc/self/oom_score_adj") << -1000;

  Fd server(checked(accept4(kWatchdogListener, nullptr, nullptr, SOCK_CLOEXEC), "hear from a server"));
  wait_for(server.get(), POLLIN, Clock::now() + kWatchdogTick);
  Uptime deadline{0};
  bool frozen = true;  // for all that we know
  for (;;) {
    DeadlineBytes bytes{};
    const ssize_t count = server ? recv(server.get(), bytes.data(), bytes.size(), MSG_DONTWAIT) : -1;
    const bool is_told = count == std::ssize(bytes);
    if (is_told) deadline = std::bit_cast<Uptime>(bytes);
    if (count == 0 || (count < 0 && errno != EAGAIN)) server.reset();

    if (host_uptime() >= deadline) {
      freeze_vmms(state);
      frozen = true;
    } else if (std::exchange(frozen, false)) {
      signal_vmms(state, SIGCONT);
    }
    if (is_told) send(server.get(), bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL);

    if (wait_for(server ? server.get() : kWatchdogListener, POLLIN, Clock::now() + kWatchdogTick)) {
      if (!server) server.reset(accept4(kWatchdogListener, nullptr, nullptr, SOCK_CLOEXEC));
    } else if (!server && signal_vmms(state, 0) == 0) {
      return;
    }
  }
}

}  // namespace tercet::sandbox
