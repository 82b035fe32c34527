#include "cuda/tensor_map.h"

#include <cuda_runtime_api.h>

#include <array>
#include <cstddef>
#include <stdexcept>
#include <string>

#include "cuda/params.h"
#include "cuda/status.h"

namespace tercet::kda::cuda {
namespace {

using Encode = decltype(&cuTensorMapEncodeTiled);

/// Looked up at run time, so that the library loads on a machine with no driver.
Encode find_encoder() {
  void* function = nullptr;
  cudaDriverEntryPointQueryResult found{};
#if CUDART_VERSION >= 12050
  const cudaError_t status =
      cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, &found);
#else
  const cudaError_t status = cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault, &found);
#endif
  check_status(status, "look up cuTensorMapEncodeTiled");
  if (found != cudaDriverEntryPointSuccess) {
    throw std::runtime_error("the CUDA driver has no cuTensorMapEncodeTiled; it needs to be for CUDA 12 or later");
  }
  return reinterpret_cast<Encode>(function);
}

}  // namespace

CUtensorMap make_chunk_map(const TensorView& view) {
  CUtensorMap map{};
  if (view.shape[0] == 0 || view.shape[1] == 0) {
    return map;
  }
  static const Encode kEncode = find_encoder();
  const int element_bytes = size_of(view.dtype);
  const auto size = [&](std::size_t dimension) { return static_cast<cuuint64_t>(view.shape.at(dimension)); };
  // The stride of a dimension of size 1 may be anything, which the driver would refuse.
  const auto stride = [&](std::size_t dimension) {
    return static_cast<cuuint64_t>(size(dimension) == 1 ? kBlockRowBytes : view.strides.at(dimension) * element_bytes);
  };
  const std::array<cuuint64_t, 4> sizes{size(3), size(1), size(2), size(0)};
  const std::array<cuuint64_t, 3> strides{stride(1), stride(2), stride(0)};
  const std::array<cuuint32_t, 4> box{static_cast<cuuint32_t>(kBlockRowBytes / element_bytes), kChunk, 1, 1};
  const std::array<cuuint32_t, 4> steps{1, 1, 1, 1};
  const auto encode = [&] {
    return kEncode(&map, element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32,
                   sizes.size(), view.data, sizes.data(), strides.data(), box.data(), steps.data(),
                   CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                   CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult result = encode();
  if (result == CUDA_ERROR_INVALID_CONTEXT) {
    // A new thread has no context until the runtime binds one.
    check_status(cudaSetDevice(current_device()), "bind the device to this thread");
    result = encode();
  }
  if (result != CUDA_SUCCESS) {
    throw std::runtime_error("CUDA failed to describe an input to TMA: driver error " + std::to_string(result));
  }
  return map;
}

}  // namespace tercet::kda::cuda
