#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>

#include "protocol/codec.h"
#include "protocol/messages.h"
#include "protocol/session.h"
#include "tests/protocol_fuzz.h"

namespace tercet::sandbox::wire {
namespace {

// Two ends, and the bytes that are on their way between them.
struct Ends : GuestSession::Listener {
  Ends() {
    host.restart(1);
    reconnect();
  }

  void on_identity(const Identity& /*identity*/) override {}
  void on_clock(std::int64_t /*time_ns*/) override {}
  void on_streams_lost() override { accepted.clear(); }
  void on_stream(StreamId id) override { accepted.push_back(id); }

  void greet() { host.greet(encode(~std::uint64_t{0}, ++greetings), {}); }
  void reconnect() {
    to_guest.clear();
    to_host.clear();
    host.disconnect();
    greet();
  }
  static void send(SessionEnd& from, std::string& to, std::size_t most) {
    const std::string_view bytes = from.outgoing().substr(0, most);
    to.append(bytes);
    from.sent(bytes.size());
  }
  static std::string take(std::string& from, std::size_t most) {
    std::string bytes = from.substr(0, most);
    from.erase(0, most);
    return bytes;
  }
  void settle() {
    while (!host.outgoing().empty() || !guest.outgoing().empty() || !to_guest.empty() || !to_host.empty()) {
      send(host, to_guest, SIZE_MAX);
      guest.receive(take(to_guest, SIZE_MAX), *this);
      send(guest, to_host, SIZE_MAX);
      host.receive(take(to_host, SIZE_MAX));
    }
  }

  HostSession host;
  GuestSession guest;
  std::string to_guest;
  std::string to_host;
  std::vector<StreamId> accepted;
  std::uint64_t greetings = 0;
};

// One direction of one stream.
struct Flow {
  void write(Multiplexer& end, StreamId id, std::size_t most) {
    written += end.write(id, whole.substr(written, most));
    if (written == whole.size()) end.end(id);
  }
  void read(Multiplexer& end, StreamId id, std::size_t most) {
    const std::string_view bytes = end.stream(id).inbox.view().substr(0, most);
    arrived.append(bytes);
    end.consume(id, bytes.size());
    complete = end.stream(id).peer_ended && end.stream(id).inbox.empty();
  }

  std::string_view whole;
  std::size_t written = 0;
  std::string arrived;
  bool complete = false;
};

// With zeros and whole frames in it, which a reader that lost its place would take for real.
std::string treacherous_bytes(std::mt19937& random, std::size_t size) {
  ByteQueue bytes;
  while (bytes.size() < size) {
    bytes.append(std::string(random() % 300, '\0'));
    append_frame(bytes, {FrameKind::data, static_cast<StreamId>(1 + random() % 8), std::to_string(random())});
  }
  return std::string(bytes.view());
}

TEST(Session, LosesAndRepeatsNothingWhereverItIsCut) {
  for (unsigned seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const std::string source = treacherous_bytes(random, 2 * kStreamWindow);
    const auto some = [&] { return std::size_t{1} + random() % (std::size_t{2} << random() % 17); };
    Ends ends;
    std::map<StreamId, std::pair<Flow, Flow>> flows;  // down to the guest, and up from it
    int cuts = 0;
    const auto complete = [](const auto& flow) { return flow.second.first.complete && flow.second.second.complete; };

    for (int step = 0; flows.size() < 8 || !std::ranges::all_of(flows, complete); ++step) {
      ASSERT_LT(step, 1'000'000) << "the streams are stuck";
      if (flows.size() < 8 && random() % 20 == 0) {
        const auto part = [&] { return Flow{std::string_view(source).substr(random() % source.size())}; };
        flows[ends.host.streams().open()] = {part(), part()};
      }
      const auto id = static_cast<StreamId>(1 + random() % 8);
      if (flows.contains(id)) {
        flows[id].first.write(ends.host.streams(), id, some());
        flows[id].second.read(ends.host.streams(), id, some());
      }
      if (id <= ends.accepted.size()) {
        flows[id].first.read(ends.guest.streams(), id, some());
        flows[id].second.write(ends.guest.streams(), id, some());
      }
      Ends::send(ends.host, ends.to_guest, some());
      ends.guest.receive(Ends::take(ends.to_guest, some()), ends);
      Ends::send(ends.guest, ends.to_host, some());
      ends.host.receive(Ends::take(ends.to_host, some()));
      if (random() % 15 == 0) {
        ends.reconnect();
        ++cuts;
      } else if (!ends.host.established() && random() % 10 == 0) {
        ends.greet();
      }
    }
    EXPECT_GT(cuts, 10);
    for (const auto& [id, flow] : flows) {
      EXPECT_TRUE(flow.first.arrived == flow.first.whole) << id;
      EXPECT_TRUE(flow.second.arrived == flow.second.whole) << id;
    }
  }
}

TEST(Session, FindsItsPlaceAfterACutAtEveryByteOfAFrame) {
  const std::string payload(kMaxPayloadSize, '\x7e');
  for (std::size_t cut = 0; cut <= kMaxFrameSize; ++cut) {
    Ends ends;
    const StreamId id = ends.host.streams().open();
    ends.settle();
    ends.host.streams().write(id, payload);
    Ends::send(ends.host, ends.to_guest, SIZE_MAX);
    ends.guest.receive(ends.to_guest.substr(0, cut), ends);
    ends.reconnect();
    ends.settle();
    ASSERT_TRUE(ends.guest.streams().stream(id).inbox.view() == payload) << cut;
  }
}

TEST(Session, ARestartLosesTheStreamsAtBothEnds) {
  Ends ends;
  ends.host.streams().open();
  ends.settle();
  ends.host.restart(2);
  ends.reconnect();
  ends.settle();
  EXPECT_TRUE(ends.host.established());
  EXPECT_EQ(ends.guest.streams().stream_count(), 0U);
}

TEST(Session, TheHostLosesItsStreamsIfTheGuestCannotResume) {
  Ends ends;
  const StreamId id = ends.host.streams().open();
  ends.settle();
  ends.guest.streams().write(id, "before the reboot");
  ends.settle();
  const std::uint64_t generation = ends.host.generation();
  ends.guest = {};
  ends.reconnect();
  ends.settle();
  EXPECT_TRUE(ends.host.established());
  EXPECT_NE(ends.host.generation(), generation);
}

TEST(Session, AStreamThatIsNotReadHoldsUpNoOther) {
  Ends ends;
  const StreamId stalled = ends.host.streams().open();
  const StreamId other = ends.host.streams().open();
  ends.settle();
  EXPECT_EQ(ends.guest.streams().write(stalled, std::string(2 * kStreamWindow, 'x')), kStreamWindow);
  ends.settle();
  EXPECT_EQ(ends.guest.streams().write(stalled, "more"), 0U);
  ends.guest.streams().write(other, "through");
  ends.settle();
  EXPECT_EQ(ends.host.streams().stream(other).inbox.view(), "through");
}

TEST(Session, LimitsItsStreams) {
  Multiplexer streams;
  for (std::size_t count = 0; count < kMaxStreams; ++count) streams.open();
  EXPECT_THROW(streams.open(), Error);
  streams.close(1);
  EXPECT_NO_THROW(streams.open());
}

// Why the host refuses these frames, sent so many times; empty if it does not.
std::string refusal_of(const std::vector<Frame>& frames, int times = 1) {
  Ends ends;
  ends.host.streams().open();
  ends.settle();
  ByteQueue bytes;
  for (const Frame& frame : frames) append_frame(bytes, frame);
  try {
    while (times-- > 0) ends.host.receive(bytes.view());
  } catch (const Violation& violation) {
    return violation.what();
  }
  return "";
}

TEST(Session, RefusesAGuestThatBreaksTheRules) {
  const std::string full(kMaxPayloadSize, 'x');
  const std::vector<std::pair<std::string, std::string>> cases{
      {refusal_of({{FrameKind::data, 1, full}}, 65), "overruns its window"},
      {refusal_of({{FrameKind::data, 1, full + "x"}}), "damaged"},
      {refusal_of({{FrameKind::open, 2, {}}}), "may not open"},
      {refusal_of({{FrameKind::welcome, 0, {}}}), "out of place"},
      {refusal_of({{FrameKind::credit, 1, encode(std::uint32_t{1})}}), "credit exceeds"},
      {refusal_of({{FrameKind::acknowledge, 0, encode(std::uint64_t{9})}}), "never sent"},
      {refusal_of({{FrameKind::end, 1, {}}, {FrameKind::data, 1, "x"}}), "follows a stream's end"},
      {refusal_of({{FrameKind::close, 1, {}}, {FrameKind::end, 1, {}}}), "closed stream"},
  };
  for (const auto& [refusal, reason] : cases) EXPECT_NE(refusal.find(reason), std::string::npos) << reason;
  EXPECT_EQ(refusal_of({{FrameKind::data, 1, full}}, 64), "");
}

TEST(Messages, RefuseSizesBeforeTheBytesCome) {
  EXPECT_THROW(missing_bytes(encode(static_cast<std::uint32_t>(kMaxMessageSize + 1))), Violation);
  EXPECT_THROW(decode<std::string>(encode(UINT32_MAX)), Violation);
  EXPECT_THROW(decode<std::uint64_t>("short"), Violation);
  const std::string zeros(4 * (std::size_t{kMaxListLength} + 1), '\0');
  EXPECT_THROW(decode<std::vector<std::string>>(encode(kMaxListLength + 1) + zeros), Violation);
  EXPECT_EQ(decode<std::vector<std::string>>(encode(kMaxListLength) + zeros).size(), kMaxListLength);
}

// Snapshots hold agents that read exactly these bytes.
TEST(Messages, KeepTheirEncoding) {
  using namespace std::string_literals;
  EXPECT_EQ(pack_request(Dial{0x1f90}), "\3\0\0\0\x13\x90\x1f"s);
  EXPECT_EQ(pack_request(SignalProcess{{7, "t"}, 9}), "\x0c\0\0\0\3\7\0\0\0\1\1\0\0\0t\x09"s);
  EXPECT_EQ(pack_reply(Output{Source::error, "hi"}), "\x08\0\0\0\2\1\2\0\0\0hi"s);
  EXPECT_EQ(pack_output_header(Source::error, 2) + "hi", pack_reply(Output{Source::error, "hi"}));
}

TEST(Fuzz, MutatedGuestInputIsReadOrRefused) {
  const std::string honest = honest_guest_input();
  ASSERT_EQ(feed_host(honest).replies, std::variant_size_v<Reply>);
  ASSERT_FALSE(feed_host(honest).refused);

  constexpr int kRuns = 4000;
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the test must repeat
  int refused = 0;
  for (int run = 0; run < kRuns; ++run) {
    std::string input = honest;
    for (unsigned edits = 1 + random() % 3; edits > 0; --edits) {
      const std::size_t at = random() % input.size();
      const unsigned edit = random() % 8;
      if (edit == 0)
        input.erase(at, random() % 16);
      else if (edit == 1)
        input.insert(at, honest.substr(random() % honest.size(), random() % 64));
      else
        input[at] = static_cast<char>(edit == 2 ? 0xff : random() % (1U << (edit + 1)));
    }
    refused += feed_host(input).refused ? 1 : 0;
  }
  EXPECT_GT(refused, kRuns / 10);
  EXPECT_LT(refused, kRuns * 9 / 10);
}

}  // namespace
}  // namespace tercet::sandbox::wire
