#include <gtest/gtest.h>
#include <sys/socket.h>

#include <array>
#include <future>

#include "os/descriptor_passing.h"
#include "os/unix_socket.h"
#include "protocol/guest_call.h"
#include "protocol/session.h"

namespace tercet::sandbox {
namespace {

using Streams = GuestLink::Streams;

Deadline in_a_while() { return Clock::now() + std::chrono::seconds(60); }

// A real link, whose guest the test plays one step at a time.
class Link : public testing::Test, public wire::GuestSession::Listener {
 public:
  void on_identity(const wire::Identity& identity) override { identities.push_back(identity); }
  void on_clock(std::int64_t time_ns) override { corrected_time_ns = time_ns; }
  void on_streams_lost() override { last_stream = 0; }
  void on_stream(wire::StreamId id) override { last_stream = id; }

  void attach(Streams streams) {
    std::array<int, 2> ends{};
    checked(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()), "make sockets");
    link.attach(Fd(ends[0]), {"name", "198.18.0.9"}, streams);
    port.reset(ends[1]);
  }
  std::string take_from_host() const {
    std::string bytes(65536, '\0');
    bytes.resize(receive_some(port.get(), bytes, in_a_while()));
    return bytes;
  }
  void answer() {
    for (; !guest.outgoing().empty(); guest.sent(guest.outgoing().size()))
      send_all(port.get(), guest.outgoing(), in_a_while());
  }
  template <class Condition>
  void serve_until(Condition condition) {
    while (!condition()) {
      guest.receive(take_from_host(), *this);
      answer();
    }
  }
  void connect(Streams streams) {
    attach(streams);
    serve_until([&, known = identities.size()] { return identities.size() > known; });
    link.await_ready(in_a_while());
  }
  std::unique_ptr<GuestStream> open_stream() {
    auto stream = link.open();
    stream->write("1", in_a_while());
    serve_until([&, known = last_stream] { return last_stream != known; });
    return stream;
  }
  static std::string read_from(GuestStream& stream) {
    std::string bytes(100, '\0');
    bytes.resize(stream.read(bytes, in_a_while()).value_or(0));
    return bytes;
  }

  GuestLink link;
  Fd port;
  wire::GuestSession guest;
  std::vector<wire::Identity> identities;
  std::int64_t corrected_time_ns = 0;
  wire::StreamId last_stream = 0;
};

TEST_F(Link, StreamsGoOnOverANewSocket) {
  connect(Streams::reset);
  const auto stream = open_stream();
  stream->write("2", in_a_while());  // lost with the socket
  guest.streams().write(last_stream, "lost too");
  guest.sent(guest.outgoing().size());
  link.detach();
  stream->write("3", in_a_while());
  auto waiting = std::async(std::launch::async, [&] { return read_from(*stream); });

  connect(Streams::keep);
  EXPECT_EQ(waiting.get(), "lost too");
  const ByteQueue& inbox = guest.streams().stream(last_stream).inbox;
  serve_until([&] { return inbox.size() >= 3; });
  EXPECT_EQ(inbox.view(), "123");
  EXPECT_NE(identities.front().entropy, identities.back().entropy);
}

TEST_F(Link, StreamsGoOnOverEachSuppliedSocketUntilTheSupplierHangsUp) {
  std::pair<Fd, Fd> supplier = packet_sockets();
  link.attach(std::move(supplier.second), {"name", "198.18.0.9"}, Streams::reset);
  const auto supply = [&] {
    std::array<int, 2> ends{};
    checked(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()), "make sockets");
    EXPECT_TRUE(send_parcel(supplier.first.get(), {.descriptor = Fd(ends[0]).get()}));
    port.reset(ends[1]);
    serve_until([&, known = identities.size()] { return identities.size() > known; });
  };
  supply();
  const auto stream = open_stream();
  const ByteQueue& inbox = guest.streams().stream(last_stream).inbox;
  for (const bool silently : {true, false}) {
    stream->write("2", in_a_while());  // lost with the socket
    guest.streams().write(last_stream, "lost too");
    guest.sent(guest.outgoing().size());
    const Fd reset_without_a_word = silently ? std::move(port) : Fd();
    port.reset();
    supply();
    EXPECT_EQ(read_from(*stream), "lost too");
  }
  serve_until([&] { return inbox.size() >= 3; });
  EXPECT_EQ(inbox.view(), "122");

  std::pair<Fd, Fd> unused = packet_sockets();
  link.attach(std::move(unused.second), {"name", "198.18.0.9"}, Streams::keep);
  unused.first.reset();
  EXPECT_THROW(link.await_ready(kNoDeadline), Error);
}

TEST_F(Link, AResetAnAbortAndACloseEachWakeAReader) {
  connect(Streams::reset);
  for (int way = 0; way < 3; ++way) {
    const auto stream = open_stream();
    auto waiting = std::async(std::launch::async, [&] { return read_from(*stream); });
    if (way == 0) connect(Streams::reset);
    if (way == 1) stream->abort();
    if (way == 2) link.close();
    EXPECT_THROW(waiting.get(), Error) << way;
  }
  EXPECT_THROW(link.open(), Error);
}

TEST_F(Link, AViolationLosesTheLinkUntilTheNextAttachment) {
  connect(Streams::reset);
  const auto stream = open_stream();
  send_all(port.get(), "this is no frame", in_a_while());
  EXPECT_THROW(read_from(*stream), Error);
  EXPECT_THROW(link.open(), Error);
  connect(Streams::keep);
  EXPECT_NO_THROW(open_stream());
}

TEST_F(Link, RepeatsAGreetingThatWasDroppedAndCorrectsALateOne) {
  attach(Streams::reset);
  take_from_host();
  guest.receive(take_from_host(), *this);
  std::this_thread::sleep_for(std::chrono::milliseconds(150));
  answer();
  serve_until([&] { return corrected_time_ns != 0 || identities.size() > 1; });
  EXPECT_GT(std::max(corrected_time_ns, identities.back().time_ns), identities.front().time_ns);
}

TEST_F(Link, AHangUpEndsTheWaitForTheGuest) {
  attach(Streams::reset);
  port.reset();
  EXPECT_THROW(link.await_ready(kNoDeadline), Error);
}

TEST_F(Link, AFailureExplainsAWriteThatWasRefused) {
  connect(Streams::reset);
  GuestCall call(link, wire::WriteFile{}, in_a_while());
  serve_until([&] { return last_stream != 0; });
  guest.streams().write(last_stream, wire::pack_reply(wire::Failure{wire::Problem::no_space, "full"}));
  guest.streams().close(last_stream);
  answer();
  const auto write_on = [&] {
    while (call.write_some("contents", in_a_while()) > 0) {
    }
  };
  EXPECT_THROW(write_on(), wire::Refusal);
}

}  // namespace
}  // namespace tercet::sandbox
