#pragma once

#include "cuda/ptx/warp.cuh"
#include "cuda/segment.cuh"

// The end of the backward pass, a block to a value head: the gradients that belong to no one span.

namespace tercet::kda::cuda {

constexpr int kTotalsThreads = 1024;

template <int kKeySize>
__device__ __forceinline__ float* gate_partials_of(const GradientParams& params, int span_slot, int head) {
  return params.gate_partials + (int64_t{span_slot} * params.operands.value_heads + head) * 2 * kKeySize;
}

/// Thread c stores channel c.
template <int kKeySize>
__device__ __forceinline__ void store_gate_partials(const GradientParams& params, int span_slot, int head,
                                                    float d_dt_bias, float d_a_log) {
  if (params.gate_partials == nullptr) return;
  reinterpret_cast<float2*>(gate_partials_of<kKeySize>(params, span_slot, head))[threadIdx.x] = {d_dt_bias, d_a_log};
}

/// Adds the spans' shares in a fixed order, so that the result is the same from run to run.
template <int kKeySize>
__device__ __forceinline__ void sum_gate_partials(const GradientParams& params, int head) {
  constexpr int kRows = kTotalsThreads / kKeySize;
  __shared__ float2 row_sums[kRows][kKeySize];
  const int row = threadIdx.x / kKeySize, channel = threadIdx.x % kKeySize;
  float2 sum{};
#pragma unroll 8
  for (int slot = row; slot < params.span_slots; slot += kRows) {
    const float2 share = reinterpret_cast<const float2*>(gate_partials_of<kKeySize>(params, slot, head))[channel];
    sum.x += share.x, sum.y += share.y;
  }
  row_sums[row][channel] = sum;
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;

  const auto store = [](const VectorTensor& vector, int64_t index, float value) {
    if (vector.data != nullptr) store_float(vector.data, vector.dtype, index * vector.stride, value);
  };
  float d_a_log = 0;
  for (int c = threadIdx.x; c < kKeySize; c += kWarpSize) {
    float d_dt_bias = 0;
    for (const auto& sums : row_sums) d_dt_bias += sums[c].x, d_a_log += sums[c].y;
    // A precomputed gate ignores both parameters.
    store(params.d_dt_bias, int64_t{head} * kKeySize + c, params.operands.gate == Gate::precomputed ? 0 : d_dt_bias);
  }
  d_a_log = sum_over_lanes<kWarpSize>(d_a_log);
  if (threadIdx.x == 0) store(params.d_a_log, head, d_a_log);
}

template <class Variant>
__global__ void __launch_bounds__(kTotalsThreads)
    gradient_totals_kernel(const __grid_constant__ GradientParams params) {
  constexpr int kKeySize = Variant::kKeySize;
  const Operands& operands = params.operands;
  const int head = blockIdx.x;
  const auto clear = [&](const TokenTensor& tensor, int of_head, int channels) {
    const Eraser eraser{tensor, of_head, channels, static_cast<int>(threadIdx.x), kTotalsThreads};
    eraser.clear_margins(operands, 0);
    if (operands.sequences > 1) eraser.clear_margins(operands, operands.sequences - 1);
  };
  if (head % operands.values_per_key_head == 0) {
    clear(params.d_q, head / operands.values_per_key_head, kKeySize);
    clear(params.d_k, head / operands.values_per_key_head, kKeySize);
  }
  clear(params.d_v, head, operands.value_size);
  clear(params.d_g, head, kKeySize);
  clear(params.d_beta, head, 1);
  if (params.gate_partials != nullptr) sum_gate_partials<kKeySize>(params, head);
}

}  // namespace tercet::kda::cuda
