#pragma once

#include "cuda/params.h"
#include "cuda/ptx/elements.cuh"

namespace tercet::kda::cuda {

/// All that the kernels fix at compile time. `Chip` is one of the two classes in chips/.
template <DType kElement, int kKeys, class ChipType>
struct Variant {
  using Element = cuda::Element<kElement>;
  using Chip = ChipType;
  static constexpr int kKeySize = kKeys;
  static constexpr int kStateWarps = values_per_block(kKeys) / 16;
  static constexpr int kScanThreads = (kStateWarps + Chip::kPrepareWarps + 1) * 32;
};

/// Where a block of 16 tokens lies in an input.
struct BlockSource {
  const CUtensorMap& map;
  const TokenTensor& tensor;
  int batch;
  int token;
  int tokens;
  int head;
  int channel;
};

}  // namespace tercet::kda::cuda
