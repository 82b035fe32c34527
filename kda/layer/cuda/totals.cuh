#pragma once

#include <cstdint>

#include "layer/cuda/packs.cuh"

// Adds up the blocks' shares of the weights' gradients, in a fixed order.

namespace tercet::kda::layer::cuda {

inline constexpr int kTotalThreads = 512;

/// weight[c, width - 1 - lag] is the sum over s of shares[s, lag, c], and bias[c] that of shares[s, kMaxWidth, c].
struct Totals {
  const float* shares;
  int count;
  int rows;  ///< of one share
  int channels;
  int width;
  DType dtype;
  void* weight;
  void* bias;
};

/// blockIdx.y is the row. Each channel's shares are dealt out to blockDim.y threads.
__global__ void __launch_bounds__(kTotalThreads) add_shares(const Totals totals) {
  __shared__ float parts[kTotalThreads];
  const int64_t channel = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const int row = static_cast<int>(blockIdx.y);
  const bool is_bias = row == kMaxWidth;
  const bool wanted = channel < totals.channels && (is_bias ? totals.bias != nullptr : row < totals.width);

  float sum = 0;
#pragma unroll 8
  for (int64_t share = threadIdx.y; share < (wanted ? totals.count : 0); share += blockDim.y) {
    sum += totals.shares[(share * totals.rows + row) * totals.channels + channel];
  }
  parts[threadIdx.y * blockDim.x + threadIdx.x] = sum;
  __syncthreads();
  if (!wanted || threadIdx.y > 0) return;
  for (unsigned part = 1; part < blockDim.y; ++part) sum += parts[part * blockDim.x + threadIdx.x];
  store_float(is_bias ? totals.bias : totals.weight, totals.dtype,
              is_bias ? channel : (channel + 1) * totals.width - 1 - row, sum);
}

}  // namespace tercet::kda::layer::cuda
