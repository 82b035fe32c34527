#pragma once

#include <cuda.h>

#include "tercet/kda/tensor_view.h"

namespace tercet::kda::cuda {

/// Lets TMA copy one chunk of one head of a [B, T, heads, channels] tensor, a swizzled block at a time. Coordinates are
/// (channel, token, head, batch). An empty tensor gets a blank map, which no kernel reads.
CUtensorMap make_chunk_map(const TensorView& view);

}  // namespace tercet::kda::cuda
