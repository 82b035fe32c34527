#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/device.h"
#include "cuda/params.h"
#include "problem.h"

// From a caller's arguments to the kernels' parameters.

namespace tercet::kda::cuda {

TokenTensor token_tensor(const TensorView& view);
StateTensor state_tensor(const TensorView& view);
VectorTensor vector_tensor(const TensorView& view);

/// A call's checked inputs, on the current device.
struct Call {
  Call(const Inputs& call_inputs, const Options& call_options);

  [[nodiscard]] bool has_many_packed() const {
    return inputs.cu_seqlens.present() && problem.sequences > kFewSequences;
  }
  [[nodiscard]] Operands operands() const;
  /// With the inputs and the first state filled in.
  [[nodiscard]] ScanParams forward_scan() const;
  [[nodiscard]] ScanParams reverse_scan(const ScanParams& forward, const OutputGradients& gradients) const;

  Inputs inputs;
  Options options;
  Problem problem;
  Device device;
};

/// Hands out a workspace in whole lines. Without one it only counts.
class Arena {
 public:
  Arena() = default;
  explicit Arena(Workspace workspace) : data_(static_cast<std::byte*>(workspace.data)) {}

  /// Null if the count is 0.
  template <class T>
  T* take(std::int64_t count) {
    const std::size_t offset = used_;
    used_ += ((static_cast<std::size_t>(count) * sizeof(T)) + kBlockRowBytes - 1) / kBlockRowBytes * kBlockRowBytes;
    return data_ == nullptr || count == 0 ? nullptr : reinterpret_cast<T*>(data_ + offset);
  }

  [[nodiscard]] std::size_t used() const { return used_; }

 private:
  std::byte* data_ = nullptr;
  std::size_t used_ = 0;
};

}  // namespace tercet::kda::cuda
