#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>

#include "ffi.h"
#include "tercet/kda/arguments.h"

// Every call starts with the fields of Inputs and Options in python/tercet/kda/_arguments.py, then the thread count.

namespace tercet::kda::binding {

using ffi::Arguments;

[[noreturn]] inline void refuse(const char* name, const char* rule) {
  throw std::invalid_argument(std::string(name) + rule);
}

inline DType dtype_of(DLDataType type, const char* name) {
  if (type.code == kDLBfloat && type.bits == 16) return DType::bfloat16;
  if (type.code == kDLFloat && type.bits == 16) return DType::float16;
  if (type.code == kDLFloat && type.bits == 32) return DType::float32;
  if (type.code == kDLInt && type.bits == 32) return DType::int32;
  if (type.code == kDLInt && type.bits == 64) return DType::int64;
  refuse(name, " has a type that the kernels do not know");
}

inline void* data_of(const DLTensor& tensor) { return static_cast<std::byte*>(tensor.data) + tensor.byte_offset; }

inline TensorView view_of(const DLTensor& tensor, const char* name) {
  if (tensor.ndim < 1 || tensor.ndim > TensorView::kMaxRank) refuse(name, " has the wrong number of dimensions");
  TensorView view{.data = data_of(tensor), .dtype = dtype_of(tensor.dtype, name), .rank = tensor.ndim};
  std::int64_t dense_stride = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.shape[axis] = tensor.shape[axis];
    // PyTorch leaves any stride on an axis of one element, which would fail the kernels' alignment rules.
    view.strides[axis] = tensor.strides != nullptr && view.shape[axis] > 1 ? tensor.strides[axis] : dense_stride;
    dense_stride *= view.shape[axis];
  }
  return view;
}

/// Reads the arguments that all calls share, then hands out the tensors that follow.
class Call {
 public:
  explicit Call(Arguments& arguments) : arguments_(arguments) {
    const DLTensor* q = arguments.tensor("q");
    if (q == nullptr) refuse("q", " must be a tensor");
    device_ = q->device;
    if (device_.device_type != kDLCPU && device_.device_type != kDLCUDA) refuse("q", " is on an unknown device");
    inputs = {.q = view_of(*q, "q"),
              .k = tensor("k"),
              .v = tensor("v"),
              .g = tensor("g"),
              .beta = tensor("beta"),
              .a_log = tensor("A_log"),
              .dt_bias = tensor("dt_bias"),
              .initial_state = tensor("initial_state"),
              .cu_seqlens = tensor("cu_seqlens")};
    options = {.scale = arguments.optional_real("scale"),
               .gate = enumerator("gate", Gate::bounded),
               .lower_bound = arguments.real("lower_bound"),
               .beta = enumerator("beta_form", Beta::double_sigmoid),
               .normalize_qk = arguments.boolean("normalize_qk"),
               .batch_invariant = arguments.boolean("batch_invariant")};
    state_v_first_ = arguments.boolean("state_v_first");
    recurrent = arguments.boolean("recurrent");
    arguments.boolean("output_final_state");  // the outputs that are present say the same
    state_interval = static_cast<int>(arguments.integer("state_interval"));
    arguments.optional_integer("intermediate_states");
    threads = static_cast<int>(arguments.integer("threads"));
    inputs.initial_state = key_first(inputs.initial_state);
  }

  TensorView tensor(const char* name) {
    const DLTensor* found = next_on_device(name);
    return found == nullptr ? TensorView{} : view_of(*found, name);
  }

  TensorView state(const char* name) { return key_first(tensor(name)); }

  /// Reads the last two arguments: a workspace or None, and whether to allocate one. Empty if there is none to be had.
  std::optional<Workspace> workspace(std::size_t needed) {
    const DLTensor* bytes = next_on_device("workspace");
    if (bytes == nullptr && needed == 0) return Workspace{};
    if (bytes == nullptr && arguments_.boolean("may_allocate")) {
      allocated_ = ffi::try_to_allocate(needed, device_);
      if (allocated_) bytes = TVMFFITensorGetDLTensorPtr(allocated_.get());
    }
    if (bytes == nullptr) return std::nullopt;
    return Workspace{.data = data_of(*bytes), .bytes = static_cast<std::size_t>(bytes->shape[0])};
  }

  [[nodiscard]] DLDevice device() const { return device_; }
  [[nodiscard]] bool on_cpu() const { return device_.device_type == kDLCPU; }

  Inputs inputs;
  Options options;
  bool recurrent = false;
  int state_interval = 0;
  int threads = 0;

 private:
  const DLTensor* next_on_device(const char* name) {
    const DLTensor* found = arguments_.tensor(name);
    if (found != nullptr && !same_device(found->device)) refuse(name, " must be on the device of q");
    return found;
  }

  [[nodiscard]] bool same_device(DLDevice other) const {
    return other.device_type == device_.device_type && (on_cpu() || other.device_id == device_.device_id);
  }

  template <typename Enum>
  Enum enumerator(const char* name, Enum last) {
    const std::int64_t value = arguments_.integer(name);
    if (value < 0 || value > static_cast<std::int64_t>(last)) refuse(name, " is out of range");
    return static_cast<Enum>(value);
  }

  [[nodiscard]] TensorView key_first(TensorView state) const {
    if (state_v_first_ && state.rank == 4) {
      std::swap(state.shape[2], state.shape[3]);
      std::swap(state.strides[2], state.strides[3]);
    }
    return state;
  }

  Arguments& arguments_;
  DLDevice device_{.device_type = kDLCPU, .device_id = 0};
  bool state_v_first_ = false;
  ffi::OwnedObject allocated_;
};

}  // namespace tercet::kda::binding
