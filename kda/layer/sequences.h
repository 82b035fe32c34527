#pragma once

#include <cstdint>

#include "layer/params.h"

// Where the convolution's work lies, for both back ends. Boundaries are read only here, and no value of them
// leads out of bounds.

namespace tercet::kda::layer {

inline constexpr int kPadding = -1;

TERCET_HOST_DEVICE int least(int a, int b) { return a < b ? a : b; }
TERCET_HOST_DEVICE int most(int a, int b) { return a < b ? b : a; }

TERCET_HOST_DEVICE int clamped(std::int64_t value, int low, int high) {
  if (value < low) return low;
  return value > high ? high : static_cast<int>(value);
}

struct Sequence {
  int index = kPadding;
  int batch = 0;
  int start = 0;
  int length = 0;
};

TERCET_HOST_DEVICE int boundary(const Convolution& call, int index) {
  return clamped(call.cu_seqlens.at(index), 0, call.tokens);
}

TERCET_HOST_DEVICE Sequence sequence_at(const Convolution& call, int index) {
  if (!call.cu_seqlens.present()) return {index, index, 0, call.tokens};
  const int start = boundary(call, index);
  return {index, 0, start, most(boundary(call, index + 1) - start, 0)};
}

/// Positions from `first` up to `last` of a sequence. Its initial state lies at the negative ones.
struct Run {
  Sequence sequence;
  int first = 0;
  int last = 0;
};

/// Cuts a tile into runs. Tokens outside every sequence come as runs of a sequence whose index is kPadding.
class Runs {
 public:
  Runs() = default;

  TERCET_HOST_DEVICE Runs(const Convolution& call, Tiling tiling, int tile)
      : cursor_(tile * tiling.tokens), end_(cursor_ + least(tiling.tokens, call.batch * call.tokens - cursor_)) {
    if (!call.cu_seqlens.present()) {
      index_ = cursor_ / call.tokens;
      return;
    }
    for (int high = call.sequences; index_ < high;) {
      const int middle = index_ + (high - index_) / 2;
      if (boundary(call, middle + 1) <= cursor_) {
        index_ = middle + 1;
      } else {
        high = middle;
      }
    }
  }

  TERCET_HOST_DEVICE bool next(const Convolution& call, Run& run) {
    while (cursor_ < end_) {
      const Sequence sequence = index_ < call.sequences ? sequence_at(call, index_) : Sequence{.start = end_};
      const int origin = sequence.batch * call.tokens + sequence.start;
      if (origin > cursor_) return take(Sequence{}, 0, origin, run);
      ++index_;
      if (origin + sequence.length > cursor_) return take(sequence, origin, origin + sequence.length, run);
    }
    return false;
  }

 private:
  TERCET_HOST_DEVICE bool take(const Sequence& sequence, int origin, int limit, Run& run) {
    const int stop = least(limit, end_);
    run = {sequence, cursor_ - origin, stop - origin};
    cursor_ = stop;
    return true;
  }

  int cursor_ = 0;
  int end_ = 0;
  int index_ = 0;
};

/// A sequence's opening is the tokens that need its initial state or leave a state of their own. One worker computes
/// it and writes all the sequence's states, so a pool is updated in place without a race. Tiles compute the rest.
TERCET_HOST_DEVICE int opening_tokens(const ConvolutionForward& call) { return most(kMaxLag, call.slots.own.columns); }

TERCET_HOST_DEVICE bool needs_tiles(const ConvolutionForward& call) {
  return call.cu_seqlens.present() || call.tokens > opening_tokens(call);
}

TERCET_HOST_DEVICE bool is_padding(const ConvolutionForward& call, const Sequence& sequence) {
  return sequence.index == kPadding || call.slots.is_padding(sequence.index);
}

/// The run whose gradient is that of the initial state.
TERCET_HOST_DEVICE Run initial_run(const Convolution& call, int sequence) {
  return {sequence_at(call, sequence), 1 - call.width, 0};
}

}  // namespace tercet::kda::layer
