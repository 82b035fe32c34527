#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

namespace tercet::ep::cuda {

inline void require(cudaError_t status, const char* step) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would be blamed
  throw std::runtime_error(std::string("CUDA failed to ") + step + ": " + cudaGetErrorString(status));
}

inline int device_index() {
  int index = 0;
  require(cudaGetDevice(&index), "name the current device");
  return index;
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int value = 0;
  require(cudaDeviceGetAttribute(&value, attribute, device_index()), "describe the device");
  return value;
}

/// The driver is looked up at run time, so that the library loads on a machine without one.
template <class Function>
Function* driver_function(const char* name) {
  void* address = nullptr;
  cudaDriverEntryPointQueryResult result{};
#if CUDART_VERSION >= 12050
  require(cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault, &result), "load the driver");
#else
  require(cudaGetDriverEntryPoint(name, &address, cudaEnableDefault, &result), "load the driver");
#endif
  if (result != cudaDriverEntryPointSuccess) throw std::runtime_error(std::string("the CUDA driver lacks ") + name);
  return reinterpret_cast<Function*>(address);
}

}  // namespace tercet::ep::cuda

#define TERCET_DRIVER(name) ::tercet::ep::cuda::driver_function<decltype(name)>(#name)
