#pragma once

#include <array>

#include "cpu/elements.h"
#include "cpu/scratch.h"

namespace tercet::kda::cpu {

/// Brings rows that are needed soon into the L2 cache, a few for each tile of a product. One head's tokens lie too far
/// apart for the processor to do that itself.
class Prefetcher {
 public:
  /// A smaller state has fewer tiles to spread a chunk's rows over.
  explicit Prefetcher(Index state_elements) : rows_per_step_(divide_up(kStateForOneRow, state_elements)) {}

  void clear() { streams_ = stream_ = row_ = 0; }

  void add(Rows rows, Index count, Index columns) {
    if (rows.first.stride == 1 && streams_ < kMaxStreams) {
      const Index element = size_of(rows.first.dtype);
      waiting_[streams_++] = {static_cast<const char*>(rows.first.data), rows.stride * element, columns * element,
                              count};
    }
  }

  void step() {
    for (Index done = 0; done < rows_per_step_ && stream_ < streams_; ++done) {
      const Stream& stream = waiting_[stream_];
      const char* row = stream.data + (row_ * stream.pitch);
      for (Index at = 0; at < stream.bytes; at += kLineBytes) {
        fetch(row + at);
      }
      fetch(row + stream.bytes - 1);
      if (++row_ == stream.rows) {
        row_ = 0;
        ++stream_;
      }
    }
  }

 private:
  static constexpr Index kStateForOneRow = Index{128} * 128;
  static constexpr Index kMaxStreams = 5;

  struct Stream {
    const char* data;
    Index pitch;
    Index bytes;
    Index rows;
  };

  static void fetch(const char* address) { __builtin_prefetch(address, /*write=*/0, /*locality=*/2); }

  Index rows_per_step_;
  std::array<Stream, kMaxStreams> waiting_{};
  Index streams_ = 0;
  Index stream_ = 0;
  Index row_ = 0;
};

}  // namespace tercet::kda::cpu
