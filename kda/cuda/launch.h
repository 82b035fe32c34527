#pragma once

#include <cuda_runtime_api.h>

#include "cuda/params.h"

namespace tercet::kda::cuda {

/// The kernels for one element type and key size. Each instance is compiled from instance.cu.in.
struct Launchers {
  cudaError_t (*forward_scan)(const ScanParams&, cudaStream_t);
  cudaError_t (*checkpoint_scan)(const ScanParams&, cudaStream_t);
  cudaError_t (*reverse_scan)(const ScanParams&, cudaStream_t);
  cudaError_t (*chunk_gradients)(const GradientParams&, cudaStream_t);
  cudaError_t (*recurrent)(const RecurrentParams&, cudaStream_t);
};

template <DType kElement, int kKeySize>
Launchers launchers();

}  // namespace tercet::kda::cuda
