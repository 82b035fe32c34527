#pragma once

#include <cstddef>

#include "tercet/kda/arguments.h"

// Kimi Delta Attention on the CPU, on up to `threads` threads.
//
// q's type is float32 or bfloat16, K and V are each at most 256, and any strides will do. cu_seqlens rises from 0 to T.
// Anything else throws std::invalid_argument, naming the argument.

namespace tercet::kda::cpu {

std::size_t chunk_forward_workspace_bytes(const Inputs& inputs, const Options& options, int threads);
std::size_t chunk_backward_workspace_bytes(const Inputs& inputs, const Options& options, int threads);
std::size_t recurrent_forward_workspace_bytes(const Inputs& inputs, const Options& options, int threads);

/// Prefill and training.
void chunk_forward(const Inputs& inputs, const Options& options, const Outputs& outputs, Workspace workspace,
                   int threads);

/// Needs nothing from the forward pass: it recomputes the states.
void chunk_backward(const Inputs& inputs, const Options& options, const OutputGradients& output_gradients,
                    const InputGradients& input_gradients, Workspace workspace, int threads);

/// Decoding: one token after another.
void recurrent_forward(const Inputs& inputs, const Options& options, const Outputs& outputs, Workspace workspace,
                       int threads);

/// The instruction set that the kernels use on this machine, such as "AVX2".
const char* vector_target();

}  // namespace tercet::kda::cpu
