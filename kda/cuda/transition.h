#pragma once

#include <cstddef>

#include "tercet/kda/cuda.h"

// What whole sequences do to a state, without their outputs. Context parallelism exchanges these. Not public.

namespace tercet::kda::cuda {

/// All float32. A sequence takes its initial state S to matrix S + final_state, if final_state is found from zero.
struct Transition {
  TensorView matrix;       ///< [N, HV, K, K]
  TensorView final_state;  ///< [N, HV, K, V]
};

/// For either function below.
std::size_t transition_workspace_bytes(const Inputs& inputs, const Options& options);

void find_transition(const Inputs& inputs, const Options& options, const Transition& transition, Workspace workspace,
                     Stream stream);

/// The gradient of the initial state alone.
void find_state_gradient(const Inputs& inputs, const Options& options, const OutputGradients& output_gradients,
                         const TensorView& initial_state, Workspace workspace, Stream stream);

}  // namespace tercet::kda::cuda
