#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "cuda/call.h"

namespace tercet::kda::cuda {

/// A call's segments, and the summaries of its split sequences. Its size depends on no tensor's data.
class Schedule {
 public:
  /// `walks` is how many directions and heads walk each segment at once.
  Schedule(const Call& call, Goal goal, std::int64_t walks, bool has_reverse, Arena& arena);

  void plan(cudaStream_t stream) const;
  /// Gives scans their places for summaries.
  void attach(ScanParams& forward, ScanParams* reverse) const;

  /// Runs the tasks from `first` to `last`: those that summarise on the pieces, and the others on all segments.
  void scan(Task first, Task last, const ScanParams& forward, const ScanParams& reverse, cudaStream_t stream) const;
  /// Gives each piece its first state, or else `whole` that part of each sequence's summary.
  void compose(Task task, const ScanParams& direction, const TensorView& whole, cudaStream_t stream) const;

 private:
  [[nodiscard]] StateTensor piece_tensor(float* data, int columns) const;

  const Call* call_;
  Goal goal_;
  SegmentList segments_{};
  SegmentList pieces_{};
  float* offsets_ = nullptr;
  float* matrices_ = nullptr;
  float* gradient_offsets_ = nullptr;
};

}  // namespace tercet::kda::cuda
