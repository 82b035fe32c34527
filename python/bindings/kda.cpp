// The KDA kernels, for python/tercet/kda/_launch.py.

#include <cstddef>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "cuda/transition.h"
#include "ffi.h"
#include "kda_call.h"
#include "tercet/kda/cpu.h"
#include "tercet/kda/cuda.h"

#ifdef TERCET_HAS_CUDA
#include <cuda_runtime_api.h>

#include "cuda/device.h"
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

void force_portable(Arguments& arguments) { cuda::force_portable(arguments.boolean("forced")); }

#else

constexpr bool kHasCuda = false;

[[maybe_unused]] cuda::Stream enter_device(const Call& /*call*/) { return nullptr; }

std::string_view cuda_error(Arguments& /*none*/) { return "this build has no CUDA kernels"; }

void force_portable(Arguments& /*forced*/) {}

#endif

std::size_t has_cuda(Arguments& /*none*/) { return kHasCuda ? 1 : 0; }

std::string_view cpu_target(Arguments& /*none*/) { return cpu::vector_target(); }

Call read_call(Arguments& arguments) {
  Call call(arguments);
  if (!kHasCuda && !call.on_cpu()) refuse("q", " is on a GPU, but this build has no CUDA kernels");
  return call;
}

/// Runs `kernel`, or else returns the size of the workspace that Python must bring.
template <class Kernel>
std::size_t run_with_workspace(Call& call, std::size_t needed, const Kernel& kernel) {
  const std::optional<Workspace> workspace = call.workspace(needed);
  if (!workspace) return needed;
  kernel(*workspace);
  return 0;
}

std::size_t run_forward(Call& call, const Outputs& outputs) {
  const Inputs& inputs = call.inputs;
  const Options& options = call.options;
  if constexpr (kHasCuda) {
    if (!call.on_cpu()) {
      cuda::Stream stream = enter_device(call);
      if (call.recurrent) {
        cuda::recurrent_forward(inputs, options, outputs, stream);
        return 0;
      }
      return run_with_workspace(call, cuda::chunk_forward_workspace_bytes(inputs, options), [&](Workspace workspace) {
        cuda::chunk_forward(inputs, options, outputs, workspace, stream);
      });
    }
  }
  const auto count = call.recurrent ? cpu::recurrent_forward_workspace_bytes : cpu::chunk_forward_workspace_bytes;
  const auto kernel = call.recurrent ? cpu::recurrent_forward : cpu::chunk_forward;
  return run_with_workspace(call, count(inputs, options, call.threads),
                            [&](Workspace workspace) { kernel(inputs, options, outputs, workspace, call.threads); });
}

std::size_t forward(Arguments& arguments) {
  Call call = read_call(arguments);
  return run_forward(call, {.o = call.tensor("o"),
                            .final_state = call.state("final_state"),
                            .intermediate_states = call.state("intermediate_states"),
                            .state_interval = call.state_interval});
}

/// Updates the initial state in place.
std::size_t serve(Arguments& arguments) {
  Call call = read_call(arguments);
  call.inputs.slots = {.own = call.tensor("slots"),
                       .accepted_tokens = call.tensor("num_accepted_tokens"),
                       .initial = call.tensor("initial_slots"),
                       .save_positions = call.tensor("save_positions"),
                       .save_slots = call.tensor("save_slots")};
  return run_forward(call,
                     {.o = call.tensor("out"), .final_state = call.inputs.initial_state, .intermediate_states = {}});
}

std::size_t backward(Arguments& arguments) {
  Call call = read_call(arguments);
  const Inputs& inputs = call.inputs;
  const Options& options = call.options;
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
  if constexpr (kHasCuda) {
    if (!call.on_cpu()) {
      cuda::Stream stream = enter_device(call);
      return run_with_workspace(call, cuda::chunk_backward_workspace_bytes(inputs, options), [&](Workspace workspace) {
        cuda::chunk_backward(inputs, options, given, wanted, workspace, stream);
      });
    }
  }
  return run_with_workspace(
      call, cpu::chunk_backward_workspace_bytes(inputs, options, call.threads),
      [&](Workspace workspace) { cpu::chunk_backward(inputs, options, given, wanted, workspace, call.threads); });
}

/// Given the gradient of o, finds that of the initial state. Otherwise finds the matrix and the final state.
std::size_t summarize(Arguments& arguments) {
  Call call = read_call(arguments);
  if (call.on_cpu()) refuse("q", " must be on a GPU");
  if constexpr (kHasCuda) {
    const OutputGradients given{.o = call.tensor("the gradient of o"), .final_state = {}};
    const cuda::Transition found{.matrix = call.state("the matrix"), .final_state = call.state("the state")};
    cuda::Stream stream = enter_device(call);
    return run_with_workspace(
        call, cuda::transition_workspace_bytes(call.inputs, call.options), [&](Workspace workspace) {
          if (given.o.present()) {
            cuda::find_state_gradient(call.inputs, call.options, given, found.final_state, workspace, stream);
          } else {
            cuda::find_transition(call.inputs, call.options, found, workspace, stream);
          }
        });
  }
  return 0;
}

}  // namespace

TERCET_FFI_EXPORT(has_cuda)
TERCET_FFI_EXPORT(cuda_error)
TERCET_FFI_EXPORT(cpu_target)
TERCET_FFI_EXPORT(force_portable)
TERCET_FFI_EXPORT(forward)
TERCET_FFI_EXPORT(serve)
TERCET_FFI_EXPORT(backward)
TERCET_FFI_EXPORT(summarize)

}  // namespace tercet::kda::binding
