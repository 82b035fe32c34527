#include "cuda/limits.h"

#include <algorithm>
#include <cstdint>
#include <limits>
#include <string>
#include <string_view>

#include "cuda/params.h"

namespace tercet::kda::cuda {
namespace {

constexpr int kVectorBytes = 16;
constexpr int kMaxHeadSize = 256;
constexpr std::int64_t kMaxCount = std::numeric_limits<int>::max() - kChunk;

/// Whether the view is made of aligned 16-byte vectors along dimension `dense` of its four.
bool is_vectorized(const TensorView& view, int dense) {
  if (std::find(view.shape.begin(), view.shape.begin() + view.rank, 0) != view.shape.begin() + view.rank) {
    return true;
  }
  for (int dimension = 0; dimension < view.rank; ++dimension) {
    const std::int64_t stride = view.strides.at(dimension);
    const bool fits =
        dimension == dense ? stride == 1 : stride >= 0 && stride * size_of(view.dtype) % kVectorBytes == 0;
    if (!fits && view.shape.at(dimension) > 1) {
      return false;
    }
  }
  return reinterpret_cast<std::uintptr_t>(view.data) % kVectorBytes == 0;
}

[[noreturn]] void refuse_layout(std::string_view name, const TensorView& view, const std::string& dense) {
  std::string found = "strides";
  for (int dimension = 0; dimension < view.rank; ++dimension) {
    found.append(" ").append(std::to_string(view.strides.at(dimension)));
  }
  found += " and an address " + std::to_string(reinterpret_cast<std::uintptr_t>(view.data) % kVectorBytes) +
           " bytes past a multiple of 16";
  refuse(name, "have a stride of 1 in " + dense + ", and its address and other strides at multiples of 16 bytes",
         found);
}

void check_rows(std::string_view name, const TensorView& view) {
  if (!is_vectorized(view, 3)) {
    refuse_layout(name, view, "its last dimension");
  }
}

void check_state(std::string_view name, const TensorView& view) {
  if (view.present() && !is_vectorized(view, 3) && !is_vectorized(view, 2)) {
    refuse_layout(name, view, "one of its last two dimensions");
  }
}

void check_head_sizes(const Problem& problem) {
  if (problem.key_size != 64 && problem.key_size != 128 && problem.key_size != kMaxHeadSize) {
    refuse("q", "have a head size of 64, 128 or 256 on the GPU", std::to_string(problem.key_size));
  }
  if (problem.value_size % kMinValueSize != 0 || problem.value_size > kMaxHeadSize) {
    refuse("v", "have a head size of 64, 128, 192 or 256 on the GPU", std::to_string(problem.value_size));
  }
}

}  // namespace

std::int64_t most_parts(const Problem& problem, const Inputs& inputs, int tokens) {
  if (inputs.cu_seqlens.present()) {
    return (problem.tokens / tokens) + problem.sequences;
  }
  return problem.sequences * ((problem.tokens + tokens - 1) / tokens);
}

Problem check_cuda_inputs(const Inputs& inputs, const Options& options) {
  const Problem problem = check_inputs(inputs, options);
  if (inputs.q.dtype == DType::float32) {
    refuse("q", "be bfloat16 or float16 on the GPU", name_of(inputs.q.dtype));
  }
  check_head_sizes(problem);
  if (problem.tokens > kMaxCount) {
    refuse("q", "have fewer than 2^31 - 16 tokens", std::to_string(problem.tokens));
  }
  // Each kernel's grid is one-dimensional, and decoding takes two blocks a head.
  const std::int64_t most_slots = kMaxCount / 2 / problem.value_heads;
  if (problem.sequences > most_slots || most_parts(problem, inputs, kChunk) > most_slots) {
    refuse("v", "have fewer than 2^30 chunks of 16 tokens over all heads and sequences",
           std::to_string(problem.sequences) + " sequences and T = " + std::to_string(problem.tokens));
  }
  if (problem.sequences == 0 && problem.batch * problem.tokens > 0) {
    refuse("cu_seqlens", "have at least two boundaries, since there are tokens", "one");
  }
  check_rows("q", inputs.q);
  check_rows("k", inputs.k);
  check_rows("v", inputs.v);
  check_rows("g", inputs.g);
  check_state("initial_state", inputs.initial_state);
  return problem;
}

void check_cuda_outputs(const Problem& problem, const Inputs& inputs, const Outputs& outputs, bool recurrent) {
  check_outputs(problem, inputs, outputs, recurrent);
  check_rows("o", outputs.o);
  check_state("final_state", outputs.final_state);
}

void check_cuda_gradients(const Problem& problem, const Inputs& inputs, const OutputGradients& output_gradients,
                          const InputGradients& input_gradients) {
  check_gradients(problem, inputs, output_gradients, input_gradients);
  check_rows("the gradient of o", output_gradients.o);
  check_state("the gradient of final_state", output_gradients.final_state);
  check_rows("the gradient of q", input_gradients.q);
  check_rows("the gradient of k", input_gradients.k);
  check_rows("the gradient of v", input_gradients.v);
  check_rows("the gradient of g", input_gradients.g);
  check_state("the gradient of initial_state", input_gradients.initial_state);
}

}  // namespace tercet::kda::cuda
