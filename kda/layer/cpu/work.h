#pragma once

#include "cpu/elements.h"
#include "layer/params.h"

// The pieces that threads share out. Their sizes depend on the shapes alone, and so do the results.

namespace tercet::kda::layer::cpu {

using kda::cpu::Index;

/// With its weights and windows, a slab of this many channels stays in the first-level cache.
inline constexpr int kSlabChannels = 384;

struct Range {
  Index first = 0;
  Index last = 0;

  [[nodiscard]] Index size() const { return last - first; }
};

/// A tile of tokens, or else some sequences, in one slab of channels.
struct Job {
  Range channels;
  Tiling tiling;
  int tile = -1;
  Range sequences;
};

/// The kernels for one instruction set.
struct Kernels {
  const char* target;
  void (*convolution_forward)(const ConvolutionForward&, const Job&);
  void (*convolution_backward)(const ConvolutionBackward&, const Job&, float* sums);
  void (*norm_forward)(const NormForward&, Range rows);
  void (*norm_backward)(const NormBackward&, Range rows, float* sums);
};

/// Those for the instruction set that the KDA kernels use.
const Kernels& active_kernels();

/// array[outer, row, channel..]
inline kda::cpu::Row row_of(const Array& array, DType type, Index outer, Index row, Index channel = 0) {
  return kda::cpu::Row{array.data, type, array.channel_stride}.shifted(array.offset(outer, row, channel));
}

inline kda::cpu::Row dense_row(const void* data, DType type) { return {const_cast<void*>(data), type, 1}; }

}  // namespace tercet::kda::layer::cpu
