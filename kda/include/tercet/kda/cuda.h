#pragma once

#include <cstddef>

#include "tercet/kda/arguments.h"

struct CUstream_st;

// Kimi Delta Attention on the current CUDA device, which must have compute capability 8.0 or later.
//
// q's type is bfloat16 or float16, K is 64, 128 or 256, and V is 64, 128, 192 or 256. In q, k, v, g, o and their
// gradients the last stride is 1, and the pointer and the other strides are multiples of 16 bytes. The same holds for a
// state, along either of its last two dimensions.
// Anything else throws std::invalid_argument, naming the argument; a CUDA error throws std::runtime_error.
//
// No call allocates, synchronises or reads device memory from the host, so CUDA graphs can capture them all. The values
// of cu_seqlens are therefore not checked: they are clamped to [0, T], and a decreasing pair is an empty sequence.
// Tokens before the first boundary or after the last get zero outputs and gradients. If a sequence then overlaps
// another or those tokens, every access stays in bounds, but the results are undefined.

namespace tercet::kda::cuda {

using Stream = CUstream_st*;

/// These depend on the current device too.
std::size_t chunk_forward_workspace_bytes(const Inputs& inputs, const Options& options);
std::size_t chunk_backward_workspace_bytes(const Inputs& inputs, const Options& options);

/// Prefill and training.
void chunk_forward(const Inputs& inputs, const Options& options, const Outputs& outputs, Workspace workspace,
                   Stream stream);

/// Needs nothing from the forward pass: it recomputes the states.
void chunk_backward(const Inputs& inputs, const Options& options, const OutputGradients& output_gradients,
                    const InputGradients& input_gradients, Workspace workspace, Stream stream);

/// Decoding: one token after another, in float32.
void recurrent_forward(const Inputs& inputs, const Options& options, const Outputs& outputs, Stream stream);

}  // namespace tercet::kda::cuda
