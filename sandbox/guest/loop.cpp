#include "guest/loop.h"

#include <sys/epoll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <thread>

#include "common/error.h"

namespace tercet::sandbox::agent {

Loop::Loop() : epoll_(checked(epoll_create1(EPOLL_CLOEXEC), "create an event loop")), block_(std::size_t{64} << 10) {}

void Loop::wake_at(Deadline deadline) { wake_ = std::min(wake_, deadline); }

void Loop::wait() {
  if (std::exchange(gather_, false)) std::this_thread::sleep_for(std::chrono::milliseconds(2));
  int timeout_ms = -1;
  if (const Deadline wake = std::exchange(wake_, kNoDeadline); wake != kNoDeadline) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(wake - Clock::now()).count();
    timeout_ms = static_cast<int>(std::clamp<std::int64_t>(left, 0, 3'600'000));
  }
  if (std::exchange(busy_, false)) timeout_ms = 0;

  std::array<epoll_event, 64> events;
  const int count = epoll_wait(epoll_.get(), events.data(), events.size(), timeout_ms);
  for (int index = 0; index < count; ++index) {
    const epoll_event& event = events[index];
    ready_[event.data.fd] |= (event.events & (EPOLLHUP | EPOLLERR)) != 0 ? EPOLLIN | EPOLLOUT : event.events;
  }
}

Watched::Watched(Loop& loop, Fd fd) : loop_(&loop), fd_(std::move(fd)) {
  loop.ready_.resize(std::max<std::size_t>(loop.ready_.size(), get() + 1));
  ready() = 0;
  epoll_event event{.events = EPOLLIN | EPOLLOUT | EPOLLET, .data = {.fd = get()}};
  checked(epoll_ctl(loop.epoll_.get(), EPOLL_CTL_ADD, get(), &event), "watch a descriptor");
}

std::optional<std::string_view> Watched::read() {
  if (!fd_ || (ready() & EPOLLIN) == 0) return std::nullopt;
  errno = 0;
  const ssize_t count = ::read(get(), loop_->block_.data(), loop_->block_.size());
  if (count > 0) {
    loop_->turn_again();
    return std::string_view(loop_->block_.data(), count);
  }
  ready() &= ~EPOLLIN;
  if (errno == EAGAIN) return std::nullopt;
  return std::string_view();
}

std::optional<std::size_t> Watched::write(std::string_view bytes) {
  if (bytes.empty() || !may_write()) return 0;
  const ssize_t count = ::write(get(), bytes.data(), bytes.size());
  if (count >= 0) {
    loop_->turn_again();
    return count;
  }
  ready() &= ~EPOLLOUT;
  if (errno == EAGAIN) return 0;
  return std::nullopt;
}

bool Watched::may_write() { return (ready() & EPOLLOUT) != 0; }

}  // namespace tercet::sandbox::agent
