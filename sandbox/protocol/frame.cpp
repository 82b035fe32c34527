#include "protocol/frame.h"

#include <array>
#include <cstring>

#include "protocol/codec.h"

namespace tercet::sandbox::wire {
namespace {

constexpr std::size_t kFrameHeaderSize = kFrameOverhead - 1;
constexpr char kTrailer = 0x7e;

// A word at a time, since an emulated guest skips a whole frame of them on every resume.
std::size_t leading_zeros(std::string_view bytes) {
  std::size_t count = 0;
  for (std::uint64_t word = 0; count + sizeof word <= bytes.size(); count += sizeof word) {
    std::memcpy(&word, &bytes[count], sizeof word);
    if (word != 0) break;
  }
  while (count < bytes.size() && bytes[count] == 0) ++count;
  return count;
}

}  // namespace

void append_frame(ByteQueue& out, const Frame& frame) {
  const auto size = static_cast<std::uint16_t>(frame.payload.size());
  std::array<char, kFrameHeaderSize> header{static_cast<char>(frame.kind)};
  std::memcpy(&header[1], &size, sizeof size);
  std::memcpy(&header[3], &frame.stream, sizeof frame.stream);
  out.append({header.data(), header.size()});
  out.append(frame.payload);
  out.append({&kTrailer, 1});
}

std::optional<Frame> take_frame(ByteQueue& in, OnDamage on_damage) {
  for (;;) {
    in.drop(leading_zeros(in.view()));
    const std::string_view bytes = in.view();
    if (bytes.size() < kFrameOverhead) return std::nullopt;

    const auto kind = static_cast<std::uint8_t>(bytes[0]);
    std::uint16_t size = 0;
    std::uint32_t stream = 0;
    std::memcpy(&size, &bytes[1], sizeof size);
    std::memcpy(&stream, &bytes[3], sizeof stream);
    if (kind > static_cast<std::uint8_t>(FrameKind::close) || size > kMaxPayloadSize) {
      in.drop(1);
    } else {
      if (bytes.size() < kFrameOverhead + size) return std::nullopt;
      in.drop(kFrameOverhead + size);
      if (bytes[kFrameHeaderSize + size] == kTrailer)
        return Frame{static_cast<FrameKind>(kind), stream, bytes.substr(kFrameHeaderSize, size)};
    }
    if (on_damage == OnDamage::refuse) throw Violation("a frame is damaged");
  }
}

}  // namespace tercet::sandbox::wire
