#pragma once

#include <cstddef>

#include "tercet/kda/arguments.h"

struct CUstream_st;

// The short convolution before KDA and the gated RMS norm after it. docs/kda-layer.md defines both.
//
// A wrong argument throws std::invalid_argument, naming it. No call allocates, synchronises or reads a GPU's memory
// from the host. Weights are dense, in float32 or x's type. On a GPU they, and the rows of every tensor but a state,
// are aligned to 16 bytes.

namespace tercet::kda::layer {

/// The CPU with up to `threads` threads, or a stream of the current CUDA device.
struct Place {
  bool gpu = false;
  int threads = 1;
  CUstream_st* stream = nullptr;
};

struct ConvolutionInputs {
  TensorView x;              ///< [B, T, C]
  TensorView weight;         ///< [C, W]
  TensorView bias;           ///< [C], optional
  TensorView initial_state;  ///< [N, W - 1, C], optional
  TensorView cu_seqlens;     ///< [N + 1], optional
};

/// States that are updated in place, instead of an initial and a final one.
struct ConvolutionPool {
  TensorView states;               ///< [slots, W - 1, C]
  TensorView slots;                ///< [N] or [N, M]
  TensorView initial_slots;        ///< [N], optional
  TensorView num_accepted_tokens;  ///< [N], optional
};

struct ConvolutionOutputs {
  TensorView y;
  TensorView final_state;  ///< optional
};

struct ConvolutionGradients {
  TensorView x;
  TensorView weight;
  TensorView bias;           ///< if there is a bias
  TensorView initial_state;  ///< if there is an initial state
};

void convolution_forward(const ConvolutionInputs& inputs, const ConvolutionOutputs& outputs, Place place);
void convolution_update(const ConvolutionInputs& inputs, const ConvolutionPool& pool, const TensorView& y, Place place);
std::size_t convolution_backward_workspace_bytes(const ConvolutionInputs& inputs, Place place);
void convolution_backward(const ConvolutionInputs& inputs, const ConvolutionOutputs& output_gradients,
                          const ConvolutionGradients& input_gradients, Workspace workspace, Place place);

struct NormInputs {
  TensorView x;       ///< [..., H, D], where the leading dimensions can be viewed as one
  TensorView gate;    ///< as x
  TensorView weight;  ///< [D]
  float epsilon = 0;
  bool silu = false;  ///< of the gate, instead of its sigmoid
};

struct NormGradients {
  TensorView x;
  TensorView gate;
  TensorView weight;
};

void norm_forward(const NormInputs& inputs, const TensorView& y, Place place);
std::size_t norm_backward_workspace_bytes(const NormInputs& inputs, Place place);
void norm_backward(const NormInputs& inputs, const TensorView& grad_y, const NormGradients& input_gradients,
                   Workspace workspace, Place place);

}  // namespace tercet::kda::layer
