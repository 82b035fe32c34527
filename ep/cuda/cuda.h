#pragma once

#include <cstdint>

#include "transport/steps.h"

struct CUstream_st;

// Each function queues kernels on the current device, and never allocates or waits, so a CUDA graph can capture it.
// Rows must start at multiples of 16 bytes.

namespace tercet::ep::cuda {

struct Launch {
  CUstream_st* stream = nullptr;
  int multiprocessors = 0;  ///< the most that moving rows or experts, or a grouped product, may take; 0 for all
};

void run(const Barrier& barrier, Launch launch);
void run(const CountPairs& step, Launch launch);
void run(const PlacePairs& step, Launch launch);
void run(const ScatterRows& step, Launch launch);
void run(const ExpandRows& step, Launch launch);
void run(const FoldRows& step, Launch launch);
void run(const GatherRows& step, Launch launch);
void run(const LendExperts& step, Launch launch);
void run(const CollectGradients& step, Launch launch);
void run(const ClearSlots& step, Launch launch);

}  // namespace tercet::ep::cuda
