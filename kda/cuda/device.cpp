#include "cuda/device.h"

#include <cuda_runtime_api.h>

#include <atomic>
#include <string>

#include "cuda/status.h"

namespace tercet::kda::cuda {
namespace {

std::atomic<bool>& is_forced() {
  static std::atomic<bool> forced = false;
  return forced;
}

template <DType kElement>
Launchers launchers_for(int key_size, bool hopper) {
  if (key_size == 64) {
    return hopper ? launchers<kElement, 64, Hopper>() : launchers<kElement, 64, Portable>();
  }
  if (key_size == 128) {
    return hopper ? launchers<kElement, 128, Hopper>() : launchers<kElement, 128, Portable>();
  }
  return launchers<kElement, 256, Portable>();
}

}  // namespace

Device choose_kernels(const Problem& problem, DType element) {
  const int index = current_device();
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    check_status(cudaDeviceGetAttribute(&value, which, index), "query the device");
    return value;
  };
  const int major = attribute(cudaDevAttrComputeCapabilityMajor);
  if (major < 8) {
    refuse("the current device", "have compute capability 8.0 or later", std::to_string(major) + ".x");
  }
  const bool forced = is_forced().load();
  const bool hopper = major == 9 && !forced && problem.key_size <= 128 && problem.value_size <= 128;
  return {.multiprocessors = attribute(cudaDevAttrMultiProcessorCount),
          .shared_bytes = forced ? kLeastSharedBytes : attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
          .uses_hopper = hopper,
          .kernels = element == DType::float16 ? launchers_for<DType::float16>(problem.key_size, hopper)
                                               : launchers_for<DType::bfloat16>(problem.key_size, hopper)};
}

void force_portable(bool forced) { is_forced().store(forced); }

}  // namespace tercet::kda::cuda
