#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "protocol/byte_queue.h"

// A frame is its kind (1 byte), its payload's size (2), its stream (4), the payload, and a trailer byte. Neither the
// kind nor the trailer is ever zero, and zeros between frames are skipped. So a frame's worth of zeros ends a frame
// that was cut short, shows that it was, and leaves the reader at a boundary.
namespace tercet::sandbox::wire {

inline constexpr std::size_t kMaxFrameSize = 4096;
inline constexpr std::size_t kFrameOverhead = 8;
inline constexpr std::size_t kMaxPayloadSize = kMaxFrameSize - kFrameOverhead;

enum class FrameKind : std::uint8_t {
  // These belong to one attachment.
  greeting = 1,
  welcome,
  clock,
  // These are counted, and sent again after a break.
  acknowledge,
  open,
  data,
  credit,
  end,
  close,
};

struct Frame {
  FrameKind kind;
  std::uint32_t stream;
  std::string_view payload;
};

void append_frame(ByteQueue& out, const Frame& frame);

enum class OnDamage : std::uint8_t { skip, refuse };

// Nothing until a whole frame is there. The payload is valid until `in` grows.
std::optional<Frame> take_frame(ByteQueue& in, OnDamage on_damage);

}  // namespace tercet::sandbox::wire
