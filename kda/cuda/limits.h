#pragma once

#include "problem.h"
#include "tercet/kda/arguments.h"

// What the GPU kernels ask beyond the shared checks. Each throws std::invalid_argument, naming the argument.

namespace tercet::kda::cuda {

/// How many chunks' checkpoints the backward pass makes room for; see segment.cuh.
std::int64_t chunk_slots(const Problem& problem, const Inputs& inputs);

Problem check_cuda_inputs(const Inputs& inputs, const Options& options);
void check_cuda_outputs(const Problem& problem, const Inputs& inputs, const Outputs& outputs, bool recurrent);
void check_cuda_gradients(const Problem& problem, const Inputs& inputs, const OutputGradients& output_gradients,
                          const InputGradients& input_gradients);

}  // namespace tercet::kda::cuda
