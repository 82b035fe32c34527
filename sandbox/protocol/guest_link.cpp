#include "protocol/guest_link.h"

#include <arpa/inet.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "common/error.h"
#include "os/descriptor_passing.h"
#include "protocol/codec.h"
#include "protocol/session.h"

namespace tercet::sandbox {
namespace {

using std::chrono::milliseconds;

constexpr milliseconds kFirstGreetingRepeat{1000};
constexpr milliseconds kStaleGreeting{10};  // past this, the time that it carried is sent again
constexpr std::size_t kMaxHostname = 64;

std::int64_t wall_time_ns() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

wire::Identity to_wire(const GuestIdentity& identity) {
  in_addr address{};
  if (inet_pton(AF_INET, identity.address.c_str(), &address) != 1)
    throw Error(Fault::invalid, "'" + identity.address + "' is not an IPv4 address");
  if (identity.hostname.empty() || identity.hostname.size() > kMaxHostname)
    throw Error(Fault::invalid, "a guest's hostname has 1 to 64 characters");
  return {.hostname = identity.hostname, .machine_id = to_hex(random_bytes(16)), .address = address.s_addr};
}

bool is_supplier(const Fd& socket) {
  int type = 0;
  socklen_t length = sizeof(type);
  return getsockopt(socket.get(), SOL_SOCKET, SO_TYPE, &type, &length) == 0 && type == SOCK_SEQPACKET;
}

}  // namespace

// One thread reads the socket. Whoever has something to send does so at once, and leaves the rest to that thread.
class GuestLink::State {
 public:
  class Stream;

  State() { restart("the link to the guest was reset"); }

  void attach(Fd socket, const GuestIdentity& identity, Streams streams) {
    wire::Identity greeted = to_wire(identity);
    Fd wake(checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an event"));
    const std::scoped_lock turn(attachment_);
    stop_reading();

    const std::scoped_lock lock(mutex_);
    if (phase_ == Phase::closed) throw Error(Fault::unavailable, loss_);
    if (streams == Streams::reset && phase_ != Phase::unused)
      restart("the sandbox went back to a snapshot, or was restarted");
    Fd& place = is_supplier(socket) ? supplier_ : socket_;
    place = std::move(socket);
    wake_ = std::move(wake);
    identity_ = std::move(greeted);
    phase_ = Phase::attached;
    repeat_after_ = kFirstGreetingRepeat;
    greet();
    reader_ = std::thread([this] { read_socket(); });
  }

  void await_ready(Deadline deadline) {
    std::unique_lock lock(mutex_);
    changed_.wait_until(lock, deadline, [&] { return session_.established() || phase_ >= Phase::hung_up; });
    if (session_.established()) return;
    if (phase_ == Phase::hung_up) throw Error(Fault::unavailable, "the guest's machine ended before it was ready");
    throw Error(Fault::unavailable, phase_ > Phase::hung_up ? loss_ : "the guest's agent did not answer in time");
  }

  void detach() {
    const std::scoped_lock turn(attachment_);
    stop_reading();
  }

  void close() {
    const std::scoped_lock turn(attachment_);
    stop_reading();
    const std::scoped_lock lock(mutex_);
    phase_ = Phase::closed;
    lose_streams(0, "the connection to the sandbox was closed");
  }

  bool closed() {
    const std::scoped_lock lock(mutex_);
    return phase_ == Phase::closed;
  }

 private:
  // From `hung_up` on, no answer will come. From `violated` on, no stream can be opened.
  enum class Phase : std::uint8_t { unused, attached, detached, hung_up, violated, closed };

  void restart(const std::string& reason) { lose_streams(wire::decode<std::uint64_t>(random_bytes(8)), reason); }

  void lose_streams(std::uint64_t next_session, const std::string& reason) {
    session_.restart(next_session);
    loss_ = reason;
    changed_.notify_all();
  }

  void stop_reading() {
    if (!reader_.joinable()) return;
    {
      const std::scoped_lock lock(mutex_);
      if (phase_ == Phase::attached) phase_ = Phase::detached;
      eventfd_write(wake_.get(), 1);
    }
    reader_.join();
    const std::scoped_lock lock(mutex_);
    session_.disconnect();
    socket_.reset();
    supplier_.reset();
    wake_.reset();
  }

  void greet() {
    identity_.time_ns = wall_time_ns();
    identity_.entropy = random_bytes(32);
    session_.greet(random_bytes(wire::kNonceSize), identity_);
    greeted_at_ = Clock::now();
    flush();
  }

  // A broken socket is left for the reading thread to find.
  void flush() {
    while (phase_ == Phase::attached && socket_ && !awaiting_room_ && !session_.outgoing().empty()) {
      const std::string_view bytes = session_.outgoing();
      const ssize_t count = send(socket_.get(), bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
      if (count > 0) {
        session_.sent(count);
      } else {
        awaiting_room_ = true;
        eventfd_write(wake_.get(), 1);
      }
    }
  }

  void read_socket() {
    std::unique_lock lock(mutex_);
    try {
      while (phase_ == Phase::attached) {
        await_socket(lock);
        receive();
        if (!session_.established() && phase_ == Phase::attached) repeat_greeting();
        flush();
      }
    } catch (const std::exception& error) {
      phase_ = Phase::violated;
      restart(error.what());
    }
    awaiting_room_ = false;
    session_.disconnect();
    changed_.notify_all();
  }

  void await_socket(std::unique_lock<std::mutex>& lock) {
    const auto events = static_cast<short>(awaiting_room_ ? POLLIN | POLLOUT : POLLIN);
    std::array<pollfd, 3> requests{
        {{socket_.get(), events, 0}, {wake_.get(), POLLIN, 0}, {supplier_.get(), POLLIN, 0}}};
    const int timeout_ms = session_.established() ? -1 : 250;
    lock.unlock();
    poll(requests.data(), requests.size(), timeout_ms);
    lock.lock();
    eventfd_t ignored = 0;
    if (requests[1].revents != 0) eventfd_read(wake_.get(), &ignored);
    if ((requests[0].revents & POLLOUT) != 0) awaiting_room_ = false;
    if (requests[2].revents != 0 && phase_ == Phase::attached) take_supplied_socket();
  }

  void change_socket(Fd socket) {
    socket_ = std::move(socket);
    awaiting_room_ = false;
    session_.disconnect();
  }

  void take_supplied_socket() {
    Parcel parcel;
    if (!receive_parcel(supplier_.get(), parcel)) {
      receive();  // the guest's last words
      phase_ = Phase::hung_up;
      return;
    }
    change_socket(Fd(parcel.descriptor));
    repeat_after_ = kFirstGreetingRepeat;
    greet();
  }

  void receive() {
    if (!socket_) return;
    std::array<char, 65536> block;
    // NOLINTNEXTLINE(clang-analyzer-unix.BlockInCriticalSection): it does not wait
    const ssize_t count = recv(socket_.get(), block.data(), block.size(), MSG_DONTWAIT);
    if (count <= 0) {
      if (phase_ != Phase::attached || (count < 0 && (errno == EAGAIN || errno == EINTR))) return;
      if (supplier_)
        change_socket({});
      else
        phase_ = Phase::hung_up;
      return;
    }
    const bool was_established = session_.established();
    session_.receive({block.data(), static_cast<std::size_t>(count)});
    if (!was_established && session_.established() && Clock::now() - greeted_at_ > kStaleGreeting)
      session_.correct_clock(wall_time_ns());
    changed_.notify_all();
  }

  // The VMM may drop what comes before the agent opens its port. Waiting ever longer lets a slow guest catch up.
  void repeat_greeting() {
    if (Clock::now() - greeted_at_ < repeat_after_ || !session_.outgoing().empty()) return;
    repeat_after_ *= 2;
    greet();
  }

  std::mutex attachment_;  // orders attach, detach and close, and guards `reader_`
  std::thread reader_;

  std::mutex mutex_;
  std::condition_variable changed_;
  Phase phase_ = Phase::unused;
  wire::HostSession session_;
  std::string loss_;  // why streams were last lost
  Fd socket_;
  Fd supplier_;
  Fd wake_;
  bool awaiting_room_ = false;
  wire::Identity identity_;
  Clock::time_point greeted_at_;
  milliseconds repeat_after_{};
};

class GuestLink::State::Stream : public GuestStream {
 public:
  explicit Stream(std::shared_ptr<State> link) : link_(std::move(link)), streams_(link_->session_.streams()) {
    const std::scoped_lock lock(link_->mutex_);
    if (link_->phase_ >= Phase::violated) throw Error(Fault::unavailable, link_->loss_);
    generation_ = link_->session_.generation();
    id_ = streams_.open();  // goes out with the request
  }
  ~Stream() override { hang_up(); }

  std::optional<std::size_t> read(std::span<char> into, Deadline deadline) override {
    std::unique_lock lock(link_->mutex_);
    for (;;) {
      const wire::Multiplexer::Stream& stream = live_stream();
      if (!stream.inbox.empty()) {
        const std::size_t count = stream.inbox.view().copy(into.data(), into.size());
        streams_.consume(id_, count);
        link_->flush();
        return count;
      }
      if (stream.peer_ended) return 0;
      if (stream.peer_closed) throw Error(Fault::unavailable, "the guest broke the connection off");
      if (Clock::now() >= deadline) return std::nullopt;
      link_->changed_.wait_until(lock, deadline);
    }
  }

  void write(std::string_view bytes, Deadline deadline) override {
    while (!bytes.empty()) {
      const std::size_t count = write_some(bytes, deadline);
      if (count == 0) throw Error(Fault::unavailable, "the guest did not read in time");
      bytes.remove_prefix(count);
    }
  }

  std::size_t write_some(std::string_view bytes, Deadline deadline) override {
    std::unique_lock lock(link_->mutex_);
    for (;;) {
      const wire::Multiplexer::Stream& stream = live_stream();
      if (stream.peer_closed || stream.ended) throw Error(Fault::unavailable, "the guest no longer reads");
      const std::size_t count = streams_.write(id_, bytes);
      link_->flush();
      if (count > 0 || Clock::now() >= deadline) return count;
      link_->changed_.wait_until(lock, deadline);
    }
  }

  void close_write() override {
    const std::scoped_lock lock(link_->mutex_);
    if (!alive()) return;
    streams_.end(id_);
    link_->flush();
  }

  void abort() override {
    hang_up();
    link_->changed_.notify_all();
  }

 private:
  bool alive() const { return !aborted_ && generation_ == link_->session_.generation(); }

  const wire::Multiplexer::Stream& live_stream() const {
    if (!alive()) throw Error(Fault::unavailable, aborted_ ? "the stream was aborted" : link_->loss_);
    return streams_.stream(id_);
  }

  void hang_up() {
    const std::scoped_lock lock(link_->mutex_);
    if (alive()) streams_.close(id_);
    aborted_ = true;
    link_->flush();
  }

  std::shared_ptr<State> link_;
  wire::Multiplexer& streams_;
  std::uint64_t generation_ = 0;
  wire::StreamId id_ = 0;
  bool aborted_ = false;
};

GuestLink::GuestLink() : state_(std::make_shared<State>()) {}
GuestLink::~GuestLink() { close(); }

void GuestLink::attach(Fd socket, const GuestIdentity& identity, Streams streams) {
  state_->attach(std::move(socket), identity, streams);
}
void GuestLink::await_ready(Deadline deadline) { state_->await_ready(deadline); }
void GuestLink::detach() { state_->detach(); }
void GuestLink::close() { state_->close(); }
bool GuestLink::closed() const { return state_->closed(); }
std::unique_ptr<GuestStream> GuestLink::open() { return std::make_unique<State::Stream>(state_); }

}  // namespace tercet::sandbox
