#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

#include "cuda/launch.h"
#include "cuda/limits.h"
#include "cuda/params.h"
#include "cuda/status.h"
#include "cuda/tensor_map.h"
#include "problem.h"
#include "tercet/kda/cuda.h"

namespace tercet::kda::cuda {
namespace {

void* data_of(const TensorView& view) { return view.present() ? view.data : nullptr; }

TokenTensor token_tensor(const TensorView& view) {
  return {view.data, view.strides[0], view.strides[1], view.strides[2], view.dtype};
}

StateTensor state_tensor(const TensorView& view) {
  return {data_of(view), view.strides[0], view.strides[1], view.strides[2], view.strides[3]};
}

VectorTensor vector_tensor(const TensorView& view) { return {data_of(view), view.strides[0], view.dtype}; }

Operands make_operands(const Problem& problem, const Inputs& inputs, const Options& options) {
  return {.q = token_tensor(inputs.q),
          .k = token_tensor(inputs.k),
          .v = token_tensor(inputs.v),
          .g = token_tensor(inputs.g),
          .beta = token_tensor(inputs.beta),
          .a_log = vector_tensor(inputs.a_log),
          .dt_bias = vector_tensor(inputs.dt_bias),
          .cu_seqlens = vector_tensor(inputs.cu_seqlens),
          .tokens = static_cast<int>(problem.tokens),
          .sequences = static_cast<int>(problem.sequences),
          .value_heads = problem.value_heads,
          .values_per_key_head = problem.value_heads / problem.key_heads,
          .value_size = problem.value_size,
          .scale = problem.scale,
          .lower_bound = options.lower_bound,
          .gate = options.gate,
          .beta_form = options.beta,
          .normalize_qk = options.normalize_qk};
}

ScanParams make_scan(const Problem& problem, const Inputs& inputs, const Options& options) {
  ScanParams scan{};
  scan.q_map = make_chunk_map(inputs.q);
  scan.k_map = make_chunk_map(inputs.k);
  scan.g_map = make_chunk_map(inputs.g);
  scan.value_map = make_chunk_map(inputs.v);
  scan.operands = make_operands(problem, inputs, options);
  scan.first_state = state_tensor(inputs.initial_state);
  return scan;
}

Launchers choose_kernels(const Problem& problem, const Inputs& inputs) {
  const int device = current_device();
  int major = 0;
  check_status(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device), "query the device");
  if (major != 9) {
    refuse("the current device", "be a Hopper GPU (compute capability 9.0)", std::to_string(major) + ".x");
  }
  if (inputs.q.dtype == DType::float16) {
    return problem.key_size == 64 ? launchers<DType::float16, 64>() : launchers<DType::float16, 128>();
  }
  return problem.key_size == 64 ? launchers<DType::bfloat16, 64>() : launchers<DType::bfloat16, 128>();
}

/// Room for ScanParams::first_intermediates.
std::size_t forward_bytes(const Problem& problem, const Inputs& inputs) {
  return inputs.cu_seqlens.present() ? static_cast<std::size_t>(problem.sequences) * sizeof(std::int64_t) : 0;
}

/// Byte offsets into the backward pass's workspace, which begins with the states. Each is a multiple of 128.
struct BackwardLayout {
  std::size_t state_gradients;
  std::size_t residuals;
  std::size_t gate_partials;
  std::size_t end;
};

BackwardLayout lay_out_backward(const Problem& problem, const Inputs& inputs) {
  const std::int64_t element_bytes = size_of(inputs.q.dtype);
  const std::int64_t chunk_channels = chunk_slots(problem, inputs) * problem.value_heads * problem.key_size;
  const auto checkpoints = static_cast<std::size_t>(chunk_channels * problem.value_size * element_bytes);
  const auto residuals = static_cast<std::size_t>(problem.batch * problem.tokens * problem.value_heads *
                                                  problem.value_size * element_bytes);
  const std::size_t gate_partials = static_cast<std::size_t>(chunk_channels) * 2 * sizeof(float);
  // The extra line keeps the partials' address from being null, which means "not wanted", when there are no tokens.
  return {checkpoints, 2 * checkpoints, (2 * checkpoints) + residuals,
          (2 * checkpoints) + residuals + gate_partials + kBlockRowBytes};
}

}  // namespace

std::size_t chunk_forward_workspace_bytes(const Inputs& inputs, const Options& options) {
  return forward_bytes(check_cuda_inputs(inputs, options), inputs);
}

std::size_t chunk_backward_workspace_bytes(const Inputs& inputs, const Options& options) {
  return lay_out_backward(check_cuda_inputs(inputs, options), inputs).end;
}

void chunk_forward(const Inputs& inputs, const Options& options, const Outputs& outputs, Workspace workspace,
                   Stream stream) {
  const Problem problem = check_cuda_inputs(inputs, options);
  check_cuda_outputs(problem, inputs, outputs);
  check_workspace(workspace, forward_bytes(problem, inputs));
  const Launchers kernels = choose_kernels(problem, inputs);
  if (problem.sequences == 0) {
    return;
  }
  ScanParams scan = make_scan(problem, inputs, options);
  scan.result = token_tensor(outputs.o);
  scan.last_state = state_tensor(outputs.final_state);
  scan.intermediate_states = state_tensor(outputs.intermediate_states);
  if (outputs.intermediate_states.present() && inputs.cu_seqlens.present()) {
    scan.first_intermediates = static_cast<std::int64_t*>(workspace.data);
  }
  scan.intermediate_capacity = outputs.intermediate_states.shape[0];
  scan.chunks_per_intermediate = outputs.state_interval / kChunk;
  check_status(kernels.forward_scan(scan, stream), "launch the forward scan");
}

void chunk_backward(const Inputs& inputs, const Options& options, const OutputGradients& output_gradients,
                    const InputGradients& input_gradients, Workspace workspace, Stream stream) {
  const Problem problem = check_cuda_inputs(inputs, options);
  check_cuda_gradients(problem, inputs, output_gradients, input_gradients);
  const BackwardLayout layout = lay_out_backward(problem, inputs);
  check_workspace(workspace, layout.end);
  const Launchers kernels = choose_kernels(problem, inputs);

  auto* const scratch = static_cast<std::byte*>(workspace.data);
  const std::int64_t token_stride = std::int64_t{problem.value_heads} * problem.value_size;
  const bool wants_parameters = input_gradients.a_log.present() || input_gradients.dt_bias.present();
  ScanParams scan = make_scan(problem, inputs, options);
  const GradientParams gradients{
      .operands = scan.operands,
      .d_o = token_tensor(output_gradients.o),
      .residuals = {scratch + layout.residuals, problem.tokens * token_stride, token_stride, problem.value_size,
                    inputs.q.dtype},
      .d_q = token_tensor(input_gradients.q),
      .d_k = token_tensor(input_gradients.k),
      .d_g = token_tensor(input_gradients.g),
      .d_beta = token_tensor(input_gradients.beta),
      .d_v = token_tensor(input_gradients.v),
      .states = scratch,
      .state_gradients = scratch + layout.state_gradients,
      .gate_partials = wants_parameters ? reinterpret_cast<float*>(scratch + layout.gate_partials) : nullptr,
      .d_a_log = vector_tensor(input_gradients.a_log),
      .d_dt_bias = vector_tensor(input_gradients.dt_bias),
      .chunk_slots = static_cast<int>(chunk_slots(problem, inputs))};

  if (problem.sequences > 0) {
    scan.result = gradients.residuals;
    scan.checkpoints = scratch;
    check_status(kernels.checkpoint_scan(scan, stream), "launch the checkpoint scan");

    scan.value_map = make_chunk_map(output_gradients.o);
    scan.result = gradients.d_v;
    scan.checkpoints = scratch + layout.state_gradients;
    scan.first_state = state_tensor(output_gradients.final_state);
    scan.last_state = state_tensor(input_gradients.initial_state);
    check_status(kernels.reverse_scan(scan, stream), "launch the reverse scan");
  }
  check_status(kernels.chunk_gradients(gradients, stream), "launch the chunks' gradients");
}

void recurrent_forward(const Inputs& inputs, const Options& options, const Outputs& outputs, Stream stream) {
  const Problem problem = check_cuda_inputs(inputs, options);
  check_cuda_outputs(problem, inputs, outputs);
  if (outputs.intermediate_states.present()) {
    refuse("intermediate_states", "be absent, since only chunk_forward gives them", "a tensor");
  }
  const Launchers kernels = choose_kernels(problem, inputs);
  if (problem.sequences == 0) {
    return;
  }
  const RecurrentParams params{make_operands(problem, inputs, options), token_tensor(outputs.o),
                               state_tensor(inputs.initial_state), state_tensor(outputs.final_state)};
  check_status(kernels.recurrent(params, stream), "launch the recurrence");
}

}  // namespace tercet::kda::cuda
