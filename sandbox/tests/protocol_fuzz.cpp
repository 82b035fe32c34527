// The fuzzing entry point for what a guest sends. docs/sandbox-guest.md shows how to run it with libFuzzer.

#include "tests/protocol_fuzz.h"

#include <array>
#include <cstdlib>

#include "protocol/codec.h"
#include "protocol/messages.h"
#include "protocol/session.h"

namespace tercet::sandbox::wire {
namespace {

constexpr const char* kFuzzNonce = "0123456789abcdef";
constexpr StreamId kFuzzedStreams = 3;

std::string handshake() {
  ByteQueue bytes;
  bytes.append(kFuzzNonce);
  append_frame(bytes, {FrameKind::welcome, 0, encode(kVersion, false, std::uint64_t{0})});
  return std::string(bytes.view());
}

std::size_t read_replies(Multiplexer& streams, StreamId id, std::string& partial) {
  std::size_t replies = 0;
  for (;;) {
    if (const std::size_t missing = missing_bytes(partial)) {
      const std::string_view piece = streams.stream(id).inbox.view().substr(0, missing);
      if (piece.empty()) return replies;
      partial.append(piece);
      streams.consume(id, piece.size());
    } else {
      // What was understood must be exactly what was sent, apart from what a later version may have added.
      const std::string again = pack_reply(unpack_reply(partial));
      if (!partial.substr(kSizePrefix).starts_with(again.substr(kSizePrefix))) std::abort();
      partial.clear();
      ++replies;
    }
  }
}

}  // namespace

FuzzOutcome feed_host(std::string_view input) {
  FuzzOutcome outcome;
  if (input.empty()) return outcome;
  const std::size_t piece_size = 1 + static_cast<unsigned char>(input.front());
  HostSession host;
  host.restart(1);
  host.greet(kFuzzNonce, {});
  for (StreamId id = 1; id <= kFuzzedStreams; ++id) host.streams().write(host.streams().open(), "a request");

  // A fuzzer that starts from nothing would seldom get past the handshake, or the frames, by itself.
  if (piece_size > 128) host.receive(handshake());
  const bool add_frames = piece_size > 192;

  std::array<std::string, kFuzzedStreams> partial;
  try {
    for (std::size_t at = 1; at < input.size(); at += piece_size) {
      host.sent(host.outgoing().size());
      ByteQueue bytes;
      if (add_frames)
        append_frame(bytes, {FrameKind::data, 1, input.substr(at, piece_size)});
      else
        bytes.append(input.substr(at, piece_size));
      host.receive(bytes.view());
      for (StreamId id = 1; id <= kFuzzedStreams; ++id) {
        const Multiplexer::Stream& stream = host.streams().stream(id);
        if (stream.inbox.size() > kStreamWindow || stream.credit > kStreamWindow) std::abort();
        outcome.replies += read_replies(host.streams(), id, partial.at(id - 1));
      }
    }
  } catch (const Violation&) {
    outcome.refused = true;
  }
  return outcome;
}

std::string honest_guest_input() {
  const Entry entry{"/a/b", FileKind::file, 0644, 0120777, 5, 6, 7, "user", "staff", "/c", "../c", {{"key", "value"}}};
  const std::vector<Reply> replies{Done{},
                                   Failure{Problem::not_found, "no such file"},
                                   Output{Source::error, "some output"},
                                   Started{42},
                                   Ended{0, 9, true},
                                   Running{42, {"sh", {"-c", "true"}, {{"A", "b"}}, "/tmp"}, "tag"},
                                   entry,
                                   Change{ChangeKind::rename, "b", entry},
                                   Usage{}};
  ByteQueue bytes;
  bytes.append("\x0f the end of an old frame");
  bytes.append(handshake());
  StreamId turn = 0;
  for (const Reply& reply : replies)
    append_frame(bytes, {FrameKind::data, 1 + turn++ % kFuzzedStreams, pack_reply(reply)});
  append_frame(bytes, {FrameKind::acknowledge, 0, encode(std::uint64_t{8})});
  append_frame(bytes, {FrameKind::credit, 1, encode(std::uint32_t{9})});
  append_frame(bytes, {FrameKind::end, 2, {}});
  append_frame(bytes, {FrameKind::close, 2, {}});
  return std::string(bytes.view());
}

}  // namespace tercet::sandbox::wire

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  tercet::sandbox::wire::feed_host({reinterpret_cast<const char*>(data), size});
  return 0;
}
