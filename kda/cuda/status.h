#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

namespace tercet::kda::cuda {

inline void check_status(cudaError_t status, const char* step) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA failed to ") + step + ": " + cudaGetErrorString(status));
  }
}

inline int current_device() {
  int device = 0;
  check_status(cudaGetDevice(&device), "find the current device");
  return device;
}

}  // namespace tercet::kda::cuda
