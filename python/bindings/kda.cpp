// The KDA kernels, for python/tercet/kda/_launch.py.

#include <cstddef>
#include <stdexcept>
#include <string>
#include <string_view>

#include "ffi.h"
#include "kda_call.h"
#include "tercet/kda/cpu.h"
#include "tercet/kda/cuda.h"

#ifdef TERCET_HAS_CUDA
#include <cuda_runtime_api.h>
#include <tvm/ffi/extra/c_env_api.h>
#endif

namespace tercet::kda::binding {
namespace {

#ifdef TERCET_HAS_CUDA

constexpr bool kHasCuda = true;

/// Returns PyTorch's current stream. Python has already made the call's device the current one.
cuda::Stream enter_device(const Call& call) {
  // A fresh thread, such as autograd's, has no context until this binds one.
  if (const cudaError_t status = cudaSetDevice(call.device().device_id); status != cudaSuccess) {
    throw std::runtime_error(std::string("cudaSetDevice: ") + cudaGetErrorString(status));
  }
  return static_cast<cuda::Stream>(TVMFFIEnvGetStream(kDLCUDA, call.device().device_id));
}

/// Why the CUDA runtime cannot start; empty if it can.
std::string_view cuda_error(Arguments& /*none*/) {
  int devices = 0;
  const cudaError_t status = cudaGetDeviceCount(&devices);
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

#else

constexpr bool kHasCuda = false;

[[maybe_unused]] cuda::Stream enter_device(const Call& /*call*/) { return nullptr; }

std::string_view cuda_error(Arguments& /*none*/) { return "this build has no CUDA kernels"; }

#endif

std::size_t has_cuda(Arguments& /*none*/) { return kHasCuda ? 1 : 0; }

std::string_view cpu_target(Arguments& /*none*/) { return cpu::vector_target(); }

Call read_call(Arguments& arguments) {
  Call call(arguments);
  if (!kHasCuda && !call.on_cpu()) refuse("q", " is on a GPU, but this build has no CUDA kernels");
  return call;
}

std::size_t forward_workspace_bytes(Arguments& arguments) {
  const Call call = read_call(arguments);
  if constexpr (kHasCuda) {
    if (!call.on_cpu()) {
      enter_device(call);
      return call.recurrent ? 0 : cuda::chunk_forward_workspace_bytes(call.inputs, call.options);
    }
  }
  return call.recurrent ? cpu::recurrent_forward_workspace_bytes(call.inputs, call.options, call.threads)
                        : cpu::chunk_forward_workspace_bytes(call.inputs, call.options, call.threads);
}

std::size_t backward_workspace_bytes(Arguments& arguments) {
  const Call call = read_call(arguments);
  if constexpr (kHasCuda) {
    if (!call.on_cpu()) {
      enter_device(call);
      return cuda::chunk_backward_workspace_bytes(call.inputs, call.options);
    }
  }
  return cpu::chunk_backward_workspace_bytes(call.inputs, call.options, call.threads);
}

void forward(Arguments& arguments) {
  Call call = read_call(arguments);
  const Outputs outputs{.o = call.tensor("o"),
                        .final_state = call.state("final_state"),
                        .intermediate_states = call.state("intermediate_states"),
                        .state_interval = call.state_interval};
  const Workspace workspace = call.workspace();
  if (call.on_cpu()) {
    const auto kernel = call.recurrent ? cpu::recurrent_forward : cpu::chunk_forward;
    kernel(call.inputs, call.options, outputs, workspace, call.threads);
  } else if constexpr (kHasCuda) {
    if (call.recurrent) {
      cuda::recurrent_forward(call.inputs, call.options, outputs, enter_device(call));
    } else {
      cuda::chunk_forward(call.inputs, call.options, outputs, workspace, enter_device(call));
    }
  }
}

void backward(Arguments& arguments) {
  Call call = read_call(arguments);
  const OutputGradients given{.o = call.tensor("the gradient of o"),
                              .final_state = call.state("the gradient of final_state")};
  const InputGradients wanted{.q = call.tensor("the gradient of q"),
                              .k = call.tensor("the gradient of k"),
                              .v = call.tensor("the gradient of v"),
                              .g = call.tensor("the gradient of g"),
                              .beta = call.tensor("the gradient of beta"),
                              .a_log = call.tensor("the gradient of A_log"),
                              .dt_bias = call.tensor("the gradient of dt_bias"),
                              .initial_state = call.state("the gradient of initial_state")};
  const Workspace workspace = call.workspace();
  if (call.on_cpu()) {
    cpu::chunk_backward(call.inputs, call.options, given, wanted, workspace, call.threads);
  } else if constexpr (kHasCuda) {
    cuda::chunk_backward(call.inputs, call.options, given, wanted, workspace, enter_device(call));
  }
}

}  // namespace

TERCET_FFI_EXPORT(has_cuda)
TERCET_FFI_EXPORT(cuda_error)
TERCET_FFI_EXPORT(cpu_target)
TERCET_FFI_EXPORT(forward_workspace_bytes)
TERCET_FFI_EXPORT(backward_workspace_bytes)
TERCET_FFI_EXPORT(forward)
TERCET_FFI_EXPORT(backward)

}  // namespace tercet::kda::binding
