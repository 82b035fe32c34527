#include "vm/firecracker/vsock_dialer.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <string>

#include "common/error.h"
#include "guest/vsock_port.h"
#include "os/descriptor_passing.h"

namespace tercet::sandbox {
namespace {

constexpr std::chrono::milliseconds kFirstRedialPause{1};
constexpr std::chrono::milliseconds kLongestRedialPause{50};
constexpr std::chrono::seconds kVsockAnswerLimit{5};
constexpr std::size_t kMostVsockAnswerBytes = 32;

}  // namespace

VsockDialer::VsockDialer(Fd to_link, int vmm, std::function<Fd()> connect)
    : to_link_(std::move(to_link)),
      vmm_(vmm),
      connect_(std::move(connect)),
      asked_(checked(eventfd(0, EFD_CLOEXEC), "create an event")),
      thread_([this] { supply(); }) {}

VsockDialer::~VsockDialer() {
  shutdown(to_link_.get(), SHUT_RDWR);
  thread_.join();
}

void VsockDialer::dial() { eventfd_write(asked_.get(), 1); }

VsockDialer::Event VsockDialer::await(int socket, short events, Deadline deadline) {
  std::array<pollfd, 4> watched{
      {{to_link_.get(), POLLRDHUP, 0}, {vmm_, POLLIN, 0}, {asked_.get(), POLLIN, 0}, {socket, events, 0}}};
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
  const int timeout_ms = deadline == kNoDeadline ? -1 : static_cast<int>(std::max<std::int64_t>(left, 0));
  while (poll(watched.data(), watched.size(), timeout_ms) < 0) continue;
  if (watched[0].revents != 0 || watched[1].revents != 0) return Event::ended;
  eventfd_t count = 0;
  if (watched[2].revents != 0 && eventfd_read(asked_.get(), &count) == 0) return Event::asked;
  return watched[3].revents != 0 ? Event::socket : Event::deadline;
}

// Leaves `connection` empty unless the agent has accepted. What follows the answer's line is the agent's.
VsockDialer::Event VsockDialer::call_agent(Fd& connection, Deadline deadline) try {
  Fd socket = connect_();
  send_all(socket.get(), "CONNECT " + std::to_string(kAgentVsockPort) + '\n', deadline);
  std::string answer;
  for (char next = 0; next != '\n' && answer.size() < kMostVsockAnswerBytes; answer += next) {
    if (const Event event = await(socket.get(), POLLIN, deadline); event != Event::socket) return event;
    receive_all(socket.get(), {&next, 1}, deadline);
  }
  if (answer.starts_with("OK ")) connection = std::move(socket);
  return Event::socket;
} catch (const std::exception&) {
  return Event::socket;  // as while the guest boots
}

void VsockDialer::supply() noexcept {
  std::chrono::milliseconds pause{};
  for (Event event = await(-1, 0, kNoDeadline); event != Event::ended;) {
    pause = event == Event::asked ? kFirstRedialPause : std::min(2 * pause, kLongestRedialPause);
    Fd connection;
    event = call_agent(connection, Clock::now() + kVsockAnswerLimit);
    if (connection && send_parcel(to_link_.get(), {.descriptor = connection.get()}))
      event = await(connection.get(), POLLRDHUP, kNoDeadline);
    if (event == Event::socket) event = await(-1, 0, Clock::now() + pause);
  }
  shutdown(to_link_.get(), SHUT_RDWR);
}

}  // namespace tercet::sandbox
