// The convolution and the gated norm, for python/tercet/kda/_convolution.py and _gated_norm.py.

#include <cstddef>
#include <stdexcept>
#include <string>

#include "ffi.h"
#include "kda_call.h"
#include "layer/calls.h"

#ifdef TERCET_HAS_CUDA
#include <cuda_runtime_api.h>
#endif

namespace tercet::kda::binding {
namespace {

/// Every call starts with the thread count and x. This reads them, then hands out the tensors that follow.
class LayerCall {
 public:
  explicit LayerCall(Arguments& arguments) : arguments_(arguments) {
    place.threads = static_cast<int>(arguments.integer("threads"));
    const DLTensor* first = arguments.tensor("x");
    if (first == nullptr) refuse("x", " must be a tensor");
    x = view_of(*first, "x");
    device_ = first->device;
    place.gpu = device_.device_type == kDLCUDA;
    if (!place.gpu && device_.device_type != kDLCPU) refuse("x", " must be on the CPU or a CUDA device");
#ifdef TERCET_HAS_CUDA
    if (!place.gpu) return;
    // A fresh thread, such as autograd's, has no context until this binds one.
    if (const cudaError_t status = cudaSetDevice(device_.device_id); status != cudaSuccess) {
      throw std::runtime_error(std::string("cudaSetDevice: ") + cudaGetErrorString(status));
    }
    place.stream = static_cast<CUstream_st*>(TVMFFIEnvGetStream(kDLCUDA, device_.device_id));
#endif
  }

  TensorView tensor(const char* name) {
    const DLTensor* found = arguments_.tensor(name);
    if (found == nullptr) return {};
    if (found->device.device_type != device_.device_type ||
        (place.gpu && found->device.device_id != device_.device_id)) {
      refuse(name, " must be on the device of x");
    }
    return view_of(*found, name);
  }

  layer::ConvolutionInputs convolution_inputs() {
    return {x, tensor("weight"), tensor("bias"), tensor("initial_state"), tensor("cu_seqlens")};
  }

  layer::NormInputs norm_inputs() {
    return {x, tensor("gate"), tensor("weight"), arguments_.real("eps"), arguments_.boolean("silu")};
  }

  /// Python gives it as floats.
  Workspace workspace() {
    const TensorView floats = tensor("workspace");
    return {.data = floats.data, .bytes = static_cast<std::size_t>(floats.shape[0] * size_of(floats.dtype))};
  }

  TensorView x;
  layer::Place place;

 private:
  Arguments& arguments_;
  DLDevice device_{.device_type = kDLCPU, .device_id = 0};
};

void convolution_forward(Arguments& arguments) {
  LayerCall call(arguments);
  const auto inputs = call.convolution_inputs();
  layer::convolution_forward(inputs, {call.tensor("y"), call.tensor("final_state")}, call.place);
}

void convolution_update(Arguments& arguments) {
  LayerCall call(arguments);
  const auto inputs = call.convolution_inputs();
  const layer::ConvolutionPool pool{call.tensor("pool"), call.tensor("slots"), call.tensor("initial_slots"),
                                    call.tensor("num_accepted_tokens")};
  layer::convolution_update(inputs, pool, call.tensor("y"), call.place);
}

std::size_t convolution_workspace_bytes(Arguments& arguments) {
  LayerCall call(arguments);
  return layer::convolution_backward_workspace_bytes(call.convolution_inputs(), call.place);
}

void convolution_backward(Arguments& arguments) {
  LayerCall call(arguments);
  const auto inputs = call.convolution_inputs();
  const layer::ConvolutionOutputs given{call.tensor("the gradient of y"), call.tensor("the gradient of final_state")};
  const layer::ConvolutionGradients wanted{call.tensor("the gradient of x"), call.tensor("the gradient of weight"),
                                           call.tensor("the gradient of bias"),
                                           call.tensor("the gradient of initial_state")};
  layer::convolution_backward(inputs, given, wanted, call.workspace(), call.place);
}

void norm_forward(Arguments& arguments) {
  LayerCall call(arguments);
  const auto inputs = call.norm_inputs();
  layer::norm_forward(inputs, call.tensor("y"), call.place);
}

std::size_t norm_workspace_bytes(Arguments& arguments) {
  LayerCall call(arguments);
  return layer::norm_backward_workspace_bytes(call.norm_inputs(), call.place);
}

void norm_backward(Arguments& arguments) {
  LayerCall call(arguments);
  const auto inputs = call.norm_inputs();
  const TensorView grad_y = call.tensor("the gradient of y");
  const layer::NormGradients wanted{call.tensor("the gradient of x"), call.tensor("the gradient of gate"),
                                    call.tensor("the gradient of weight")};
  layer::norm_backward(inputs, grad_y, wanted, call.workspace(), call.place);
}

}  // namespace

TERCET_FFI_EXPORT(convolution_forward)
TERCET_FFI_EXPORT(convolution_update)
TERCET_FFI_EXPORT(convolution_workspace_bytes)
TERCET_FFI_EXPORT(convolution_backward)
TERCET_FFI_EXPORT(norm_forward)
TERCET_FFI_EXPORT(norm_workspace_bytes)
TERCET_FFI_EXPORT(norm_backward)

}  // namespace tercet::kda::binding
