#pragma once

#include "cuda/launch.h"
#include "problem.h"

namespace tercet::kda::cuda {

/// The current device, and the kernels that run a problem on it.
struct Device {
  int multiprocessors = 0;
  int shared_bytes = 0;  ///< the most that a block may use
  bool uses_hopper = false;
  Launchers kernels{};
};

/// Throws std::invalid_argument if the device is too old.
Device choose_kernels(const Problem& problem, DType element);

/// For tests and benchmarks: makes later calls take the portable kernels, with the least shared memory of any
/// supported GPU.
void force_portable(bool forced);

}  // namespace tercet::kda::cuda
