#pragma once

#include <cstdint>

#include "host_device.h"
#include "slot_table.h"
#include "tercet/kda/tensor_view.h"

// Checked calls, as the kernels of both back ends take them.

namespace tercet::kda::layer {

inline constexpr int kMaxWidth = 4;
inline constexpr int kMaxLag = kMaxWidth - 1;
inline constexpr int kSumsPerChannel = kMaxWidth + 1;  ///< the gradient of each lag's weight, then the bias's
inline constexpr int kMaxHeadSize = 256;
inline constexpr int kPackBytes = 16;  ///< what a GPU thread moves at once

TERCET_HOST_DEVICE constexpr std::int64_t divide_up(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }

/// [B, T, C], [N, W - 1, C] or [tokens, H, D]. Strides count elements; `data` is null for an absent tensor.
struct Array {
  void* data = nullptr;
  std::int64_t outer_stride = 0;
  std::int64_t row_stride = 0;
  std::int64_t channel_stride = 0;
  bool in_packs = false;  ///< every row is dense, and aligned to kPackBytes

  TERCET_HOST_DEVICE std::int64_t offset(std::int64_t outer, std::int64_t row, std::int64_t channel) const {
    return outer * outer_stride + row * row_stride + channel * channel_stride;
  }
};

/// The B * T tokens, cut into equal tiles without regard to sequences.
struct Tiling {
  int tiles = 0;
  int tokens = 0;  ///< of each tile but the last

  static Tiling of(std::int64_t all_tokens, std::int64_t most_tiles, std::int64_t least_tokens) {
    const std::int64_t even = divide_up(all_tokens, most_tiles);
    const std::int64_t size = even < least_tokens ? least_tokens : even;
    return {static_cast<int>(divide_up(all_tokens, size)), static_cast<int>(size)};
  }
};

struct Convolution {
  DType dtype = DType::float32;         ///< of x, the states, and their gradients
  DType weight_dtype = DType::float32;  ///< of the weight, the bias, and their gradients
  int batch = 0;
  int tokens = 0;
  int sequences = 0;
  int channels = 0;
  int width = 0;
  Array x;
  const void* weight = nullptr;  ///< dense [C, W]
  const void* bias = nullptr;
  Array initial_state;  ///< or the pool
  IndexTable cu_seqlens;

  int all_tokens() const { return batch * tokens; }
};

struct ConvolutionForward : Convolution {
  Array y;
  Array final_state;  ///< or the pool
  SlotTable slots;
};

struct ConvolutionBackward : Convolution {
  Array grad_y;
  Array grad_final_state;
  Array grad_x;
  Array grad_initial_state;
  void* grad_weight = nullptr;
  void* grad_bias = nullptr;
};

struct Norm {
  DType dtype = DType::float32;
  DType weight_dtype = DType::float32;
  std::int64_t rows = 0;  ///< tokens * heads
  std::int64_t heads = 0;
  int size = 0;
  float epsilon = 0;
  bool silu = false;
  Array x;
  Array gate;
  const void* weight = nullptr;
};

struct NormForward : Norm {
  void* y = nullptr;  ///< dense, as are the gradients that are written
};

struct NormBackward : Norm {
  Array grad_y;
  void* grad_x = nullptr;
  void* grad_gate = nullptr;
  void* grad_weight = nullptr;
};

}  // namespace tercet::kda::layer
