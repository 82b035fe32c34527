#pragma once

#include <cmath>
#include <cstdint>

#include "host_device.h"

// When a sequence is cut into pieces that run side by side. Lengths count chunks.

namespace tercet::kda {

struct Split {
  int pieces = 1;
  int piece_chunks = 0;  ///< the last piece may be shorter
};

struct SplitRule {
  /// A piece is walked about three times, to summarise it and then from its true state, so fewer would gain nothing.
  static constexpr int kMinPieces = 3;
  /// A shorter piece spends too much of its time filling the pipeline.
  static constexpr int kMinPieceChunks = 48;
  /// Pieces begin where intermediate states do.
  static constexpr int kPieceAlignment = 4;

  int lanes = 1;  ///< how many segments the chip can walk at once, with all their heads
  bool batch_invariant = false;
  bool is_forward = false;

  /// A sequence gets its share of the lanes, or if batch-invariant all of them.
  [[nodiscard]] TERCET_HOST_DEVICE Split split(int chunks, std::int64_t batch_chunks) const {
    if (chunks < kMinPieces * kMinPieceChunks) {
      return {1, chunks};
    }
    int pieces = batch_invariant ? lanes : static_cast<int>(std::int64_t{lanes} * chunks / batch_chunks);
    // Going forward, P pieces have 2 P - 3 summaries. With few lanes it is quicker to fit those into one wave.
    if (is_forward && pieces > kMinPieces && pieces < 8) {
      pieces = (pieces + 3) / 2;
    }
    pieces = smaller(pieces, chunks / kMinPieceChunks);
    // The pieces' summaries are composed one after another, each in the time of a few chunks.
    pieces = smaller(pieces, static_cast<int>(sqrtf(static_cast<float>(chunks))));
    if (pieces < kMinPieces) {
      return {1, chunks};
    }
    const int piece_chunks = (((chunks - 1) / pieces / kPieceAlignment) + 1) * kPieceAlignment;
    return {((chunks - 1) / piece_chunks) + 1, piece_chunks};
  }

  /// No batch of this size has more pieces of split sequences.
  [[nodiscard]] std::int64_t most_pieces(std::int64_t sequences, std::int64_t batch_chunks) const {
    const std::int64_t by_length = batch_chunks / kMinPieceChunks;
    const std::int64_t most = smaller(by_length, (batch_invariant ? sequences : 1) * lanes);
    return lanes < kMinPieces || most < kMinPieces ? 0 : most;
  }

 private:
  template <class Number>
  static TERCET_HOST_DEVICE Number smaller(Number a, Number b) {
    return a < b ? a : b;
  }
};

}  // namespace tercet::kda
