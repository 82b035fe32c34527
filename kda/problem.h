#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "tercet/kda/arguments.h"

// Checks that every back end shares. Each throws std::invalid_argument, naming the argument. None reads tensor data.

namespace tercet::kda {

/// The sizes of a call whose ranks, shapes and types agree with one another.
struct Problem {
  std::int64_t batch = 0;
  std::int64_t tokens = 0;
  std::int64_t sequences = 0;
  std::int64_t states = 0;  ///< the pool's size, or else `sequences`
  int key_heads = 0;
  int value_heads = 0;
  int key_size = 0;
  int value_size = 0;
  float scale = 0;
};

Problem check_inputs(const Inputs& inputs, const Options& options);
/// `recurrent` says which of the two forward kernels is called, since each has outputs that the other lacks.
void check_outputs(const Problem& problem, const Inputs& inputs, const Outputs& outputs, bool recurrent);
void check_gradients(const Problem& problem, const Inputs& inputs, const OutputGradients& output_gradients,
                     const InputGradients& input_gradients);
void check_workspace(Workspace workspace, std::size_t needed_bytes);

/// Throws "<argument> must <expected>; found <found>", for a back end's own limits.
[[noreturn]] void refuse(std::string_view argument, std::string_view expected, std::string_view found);
std::string_view name_of(DType type);

}  // namespace tercet::kda
