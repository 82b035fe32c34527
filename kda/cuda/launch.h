#pragma once

#include <cuda_runtime_api.h>

#include "cuda/params.h"

namespace tercet::kda::cuda {

struct Hopper;
struct Portable;

/// The kernels for one element type, key size and chip. Each instance is compiled from instance.cu.in.
struct Launchers {
  cudaError_t (*scans)(const ScanGrid&, const ScanParams& forward, const ScanParams& reverse, cudaStream_t);
  cudaError_t (*span_gradients)(const GradientParams&, cudaStream_t);
  cudaError_t (*recurrent)(const RecurrentParams&, cudaStream_t);
};

template <DType kElement, int kKeySize, class Chip>
Launchers launchers();

cudaError_t launch_plan(const PlanParams& params, cudaStream_t stream);
cudaError_t launch_number_intermediates(const ScanParams& params, cudaStream_t stream);
cudaError_t launch_compose(const ComposeParams& params, cudaStream_t stream);

}  // namespace tercet::kda::cuda
