#include "cuda/call.h"

#include "cuda/limits.h"
#include "cuda/tensor_map.h"

namespace tercet::kda::cuda {
namespace {

void* data_of(const TensorView& view) { return view.present() ? view.data : nullptr; }

}  // namespace

TokenTensor token_tensor(const TensorView& view) {
  return {view.data, view.strides[0], view.strides[1], view.strides[2], view.dtype};
}

StateTensor state_tensor(const TensorView& view) {
  return {data_of(view), view.strides[0], view.strides[1], view.strides[2], view.strides[3]};
}

VectorTensor vector_tensor(const TensorView& view) { return {data_of(view), view.strides[0], view.dtype}; }

Call::Call(const Inputs& call_inputs, const Options& call_options)
    : inputs(call_inputs),
      options(call_options),
      problem(check_cuda_inputs(inputs, options)),
      device(choose_kernels(problem, inputs.q.dtype)) {}

Operands Call::operands() const {
  return {.q = token_tensor(inputs.q),
          .k = token_tensor(inputs.k),
          .v = token_tensor(inputs.v),
          .g = token_tensor(inputs.g),
          .beta = token_tensor(inputs.beta),
          .a_log = vector_tensor(inputs.a_log),
          .dt_bias = vector_tensor(inputs.dt_bias),
          .cu_seqlens = vector_tensor(inputs.cu_seqlens),
          .slots = SlotTable::of(inputs),
          .tokens = static_cast<int>(problem.tokens),
          .sequences = static_cast<int>(problem.sequences),
          .value_heads = problem.value_heads,
          .values_per_key_head = problem.value_heads / problem.key_heads,
          .key_size = problem.key_size,
          .value_size = problem.value_size,
          .scale = problem.scale,
          .lower_bound = options.lower_bound,
          .gate = options.gate,
          .beta_form = options.beta,
          .normalize_qk = options.normalize_qk};
}

ScanParams Call::forward_scan() const {
  ScanParams scan{};
  if (device.uses_hopper) {
    scan.q_map = make_chunk_map(inputs.q);
    scan.k_map = make_chunk_map(inputs.k);
    scan.g_map = make_chunk_map(inputs.g);
    scan.value_map = make_chunk_map(inputs.v);
  }
  scan.operands = operands();
  scan.values = scan.operands.v;
  scan.first_state = state_tensor(inputs.initial_state);
  return scan;
}

ScanParams Call::reverse_scan(const ScanParams& forward, const OutputGradients& gradients) const {
  ScanParams scan = forward;
  if (device.uses_hopper) {
    scan.value_map = make_chunk_map(gradients.o);
  }
  scan.values = token_tensor(gradients.o);
  scan.first_state = state_tensor(gradients.final_state);
  return scan;
}

}  // namespace tercet::kda::cuda
