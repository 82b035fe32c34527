#pragma once

#include <cstdint>

#include "cuda/cuda.h"

// The arithmetic of a layer of experts in bfloat16, on the rows that a dispatch leaves. The rows past the last segment
// are neither read nor written. Widths are multiples of 8.

namespace tercet::ep::cuda {

/// A matrix [outputs, inputs] for each segment: the rank's own experts in one array, and its slots in another.
struct ExpertMatrices {
  void* own;
  void* slots;  ///< null if no segment of a slot has rows
  int own_count;
  int homed;
  int outputs;
  int inputs;
  // Copies that are kept from call to call lie in a third array, which is only read.
  void* kept = nullptr;
  int kept_count = 0;
  const int* kept_places = nullptr;  ///< [homed]: where each slot's matrix is in `kept`, or -1 if it is in the slot
};

inline constexpr int kSegmentPadding = 128;

/// A grouped matrix product, for GPUs of compute capability 9.0. Segments are padded to kSegmentPadding rows.
struct GroupedProduct {
  enum class Result : std::uint8_t {
    outputs,   ///< output_rows = input_rows times the matrix, transposed
    inputs,    ///< input_rows = output_rows times the matrix
    matrices,  ///< matrix = output_rows, transposed, times input_rows; the slots without rows are left alone
  };
  Result result;
  int rows;
  const int* segment_ends;
  int* counter;       ///< zero at first; launches that share it share out one product's tiles
  void* input_rows;   ///< [rows, inputs]
  void* output_rows;  ///< [rows, outputs]
  ExpertMatrices matrices;
  // A product can be made in parts. Each tile is in one of them, so the bits are the same.
  Span own_rows{};                     ///< multiples of kSegmentPadding; it does not limit the slots' rows
  Span columns{};                      ///< of a result of rows; multiples of kTileColumns
  const bool* own_matrices = nullptr;  ///< [own_count]: those to make, if not all
};

enum class Activation : std::uint8_t { swiglu, situ_glu };

/// values = activation(gate, up) times the row's route weight. For the backward pass, `values` holds its own gradient
/// on entry, and the gradients of the other two are written as well.
struct GatedActivation {
  Activation activation;
  int rows;
  int width;
  const int* used_rows;
  const void* gate_up;  ///< [rows, 2, width]
  const float* weights;
  void* values;             ///< [rows, width]
  void* gate_up_gradients;  ///< null for the forward pass
  float* weight_gradients;
};

void run(const GroupedProduct& product, Launch launch);
void run(const GatedActivation& step, Launch launch);

}  // namespace tercet::ep::cuda
