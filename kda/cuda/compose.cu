// Takes a split sequence's state from piece to piece through their summaries, in float32.
//
// Columns of a state never mix, so a block takes a few of one head, with a thread to a key.

#include "cuda/launch.h"
#include "cuda/segment.cuh"

namespace tercet::kda::cuda {
namespace {

constexpr int kColumns = 8;
/// How many elements of its row of a matrix a thread asks for at once.
constexpr int kSlab = 64;

struct alignas(16) Columns {
  float of[kColumns];
};

/// sums += this thread's row of the matrix, or of its transpose, times the state. Keys are adjacent in a matrix.
__device__ __forceinline__ void add_product(const HeadState<float>& matrix, bool transposed, const Columns* state,
                                            int keys, Columns& sums) {
#pragma unroll 1
  for (int first = 0; first < keys; first += kSlab) {
    float row[kSlab];
    if (transposed) {
#pragma unroll
      for (int i = 0; i < kSlab; i += 4) {
        const float4 four = *reinterpret_cast<const float4*>(matrix.data + threadIdx.x * keys + first + i);
        row[i] = four.x, row[i + 1] = four.y, row[i + 2] = four.z, row[i + 3] = four.w;
      }
    } else {
#pragma unroll
      for (int i = 0; i < kSlab; ++i) row[i] = matrix.data[(first + i) * keys + threadIdx.x];
    }
#pragma unroll
    for (int i = 0; i < kSlab; ++i) {
      const Columns of_key = state[first + i];
#pragma unroll
      for (int c = 0; c < kColumns; ++c) sums.of[c] += row[i] * of_key.of[c];
    }
  }
}

__global__ void __launch_bounds__(256) compose_kernel(const __grid_constant__ ComposeParams params) {
  extern __shared__ Columns shared_state[];
  const Operands& operands = params.operands;
  const int groups = params.columns / kColumns;
  const int first_column = blockIdx.x % groups * kColumns, head = blockIdx.x / groups % operands.value_heads;
  const Segment first = segment_in_list(operands, params.pieces, blockIdx.x / groups / operands.value_heads);
  if (first.pieces == 0 || !first.is_first()) return;

  const auto load = [&](const StateTensor& tensor, int slot) {
    const HeadState<float> from(tensor, slot, head);
    Columns columns;
#pragma unroll
    for (int c = 0; c < kColumns; ++c)
      columns.of[c] = from.data == nullptr ? 0 : *from.at(threadIdx.x, first_column + c);
    return columns;
  };
  const auto store = [&](const StateTensor& tensor, int slot, const Columns& columns) {
    const HeadState<float> to(tensor, slot, head);
#pragma unroll
    for (int c = 0; c < kColumns; ++c) *to.at(threadIdx.x, first_column + c) = columns.of[c];
  };

  const bool reverse = params.task == Task::gradient_offset, wants_whole = params.whole.data != nullptr;
  Columns state = load(params.first_state, operands.slots.initial_slot(first.sequence));
  for (int step = 0; step < first.pieces; ++step) {
    const int slot = first.piece_slot + (reverse ? first.pieces - 1 - step : step);
    const bool goes_on = wants_whole || step + 1 < first.pieces;
    Columns next = params.task == Task::matrix ? load(params.piece_matrices, step == 0 ? slot : kNoSlot)
                                               : load(params.piece_states, goes_on ? slot : kNoSlot);
    if (!wants_whole) store(params.piece_states, slot, state);
    // The opening piece began from the true state, so its offset is already the next state.
    if (goes_on && step > 0) {
      __syncthreads();
      shared_state[threadIdx.x] = state;
      __syncthreads();
      add_product({params.piece_matrices, slot, head}, reverse, shared_state, operands.key_size, next);
    }
    state = next;
  }
  if (wants_whole) store(params.whole, first.sequence, state);
}

}  // namespace

cudaError_t launch_compose(const ComposeParams& params, cudaStream_t stream) {
  const int keys = params.operands.key_size;
  const int64_t blocks = int64_t{params.pieces.size} * params.operands.value_heads * (params.columns / kColumns);
  if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  compose_kernel<<<blocks, keys, keys * sizeof(Columns), stream>>>(params);
  return cudaGetLastError();
}

}  // namespace tercet::kda::cuda
