#pragma once

#include "problem.h"
#include "tercet/kda/arguments.h"

// What the GPU kernels ask beyond the shared checks. Each throws std::invalid_argument, naming the argument.

namespace tercet::kda::cuda {

/// The sequences make no more than this many parts of `tokens` each, wherever their boundaries lie.
std::int64_t most_parts(const Problem& problem, const Inputs& inputs, int tokens);

Problem check_cuda_inputs(const Inputs& inputs, const Options& options);
void check_cuda_outputs(const Problem& problem, const Inputs& inputs, const Outputs& outputs, bool recurrent);
void check_cuda_gradients(const Problem& problem, const Inputs& inputs, const OutputGradients& output_gradients,
                          const InputGradients& input_gradients);

}  // namespace tercet::kda::cuda
