// The backward pass. Its checkpoints are large, so it takes the heads a group at a time.

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "cuda/call.h"
#include "cuda/limits.h"
#include "cuda/schedule.h"
#include "cuda/status.h"
#include "tercet/kda/cuda.h"

namespace tercet::kda::cuda {
namespace {

constexpr std::int64_t kMostCheckpointBytes = std::int64_t{16} << 30U;

std::int64_t divide_up(std::int64_t count, std::int64_t divisor) { return (count + divisor - 1) / divisor; }

std::int64_t span_slots(const Call& call) {
  return most_parts(call.problem, call.inputs, span_tokens(call.problem.key_size));
}

/// Some consecutive key heads, with their value heads.
class HeadGroup {
 public:
  HeadGroup(const Problem& problem, int first, int count)
      : first_(first), count_(count), members_(problem.value_heads / problem.key_heads), key_size_(problem.key_size) {}

  [[nodiscard]] Inputs of(Inputs inputs) const {
    narrow(inputs);
    return inputs;
  }

  [[nodiscard]] InputGradients of(InputGradients gradients) const {
    narrow(gradients);
    return gradients;
  }

  [[nodiscard]] OutputGradients of(OutputGradients gradients) const {
    narrow(gradients.o, 2, members_);
    narrow(gradients.final_state, 1, members_);
    return gradients;
  }

 private:
  /// `width` is the dimension's size for one key head.
  void narrow(TensorView& view, std::size_t dimension, std::int64_t width) const {
    if (view.present()) {
      const std::int64_t offset = view.data == nullptr ? 0 : first_ * width * view.strides.at(dimension);
      view.data = static_cast<std::byte*>(view.data) + (offset * size_of(view.dtype));
      view.shape.at(dimension) = count_ * width;
    }
  }

  template <class Tensors>
  void narrow(Tensors& tensors) const {
    narrow(tensors.q, 2, 1);
    narrow(tensors.k, 2, 1);
    narrow(tensors.v, 2, members_);
    narrow(tensors.g, 2, members_);
    narrow(tensors.beta, 2, members_);
    narrow(tensors.a_log, 0, members_);
    narrow(tensors.dt_bias, 0, members_ * key_size_);
    narrow(tensors.initial_state, 1, members_);
  }

  std::int64_t first_;
  std::int64_t count_;
  std::int64_t members_;
  std::int64_t key_size_;
};

/// As many as one sequence needs to fill the chip in two directions, unless their checkpoints would be too large.
int key_heads_per_group(const Call& call) {
  const Problem& problem = call.problem;
  const std::int64_t members = problem.value_heads / problem.key_heads;
  const std::int64_t bytes =
      2 * span_slots(call) * members * problem.key_size * problem.value_size * size_of(call.inputs.q.dtype);
  const std::int64_t most =
      std::min(call.device.multiprocessors / (2 * members), kMostCheckpointBytes / std::max<std::int64_t>(bytes, 1));
  return static_cast<int>(divide_up(problem.key_heads, divide_up(problem.key_heads, std::max<std::int64_t>(most, 1))));
}

Call first_group(const Call& call) {
  return {HeadGroup(call.problem, 0, key_heads_per_group(call)).of(call.inputs), call.options};
}

/// What each group uses in turn.
struct BackwardMemory {
  // The size of a group depends on the batch, so batch-invariant splits go by all the heads.
  BackwardMemory(const Call& call, const Call& group, Arena arena)
      : schedule(group, Goal::first_states,
                 std::int64_t{2} * (call.options.batch_invariant ? call : group).problem.value_heads, true, arena) {
    const Problem& problem = group.problem;
    const std::int64_t spans = span_slots(group) * problem.value_heads;
    const std::int64_t key_spans = problem.key_heads == problem.value_heads ? 0 : span_slots(group) * problem.key_heads;
    states = arena.take<std::uint16_t>(spans * problem.key_size * problem.value_size);
    state_gradients = arena.take<std::uint16_t>(spans * problem.key_size * problem.value_size);
    residuals = arena.take<std::uint16_t>(problem.batch * problem.tokens * problem.value_heads * problem.value_size);
    remainders = arena.take<std::uint16_t>(spans * kChunk * problem.value_size);
    group_sums = arena.take<float>(key_spans * 2 * span_tokens(problem.key_size) * problem.key_size);
    gate_partials = arena.take<float>((spans * 2 * problem.key_size) + 1);  // never null, which means "not wanted"
    bytes = arena.used();
  }

  Schedule schedule;
  void* states;
  void* state_gradients;
  void* residuals;
  void* remainders;
  float* group_sums;
  float* gate_partials;
  std::size_t bytes;
};

void run_group(const Call& group, const OutputGradients& given, const InputGradients& wanted,
               const BackwardMemory& memory, Stream stream) {
  const Problem& problem = group.problem;
  const std::int64_t token_stride = std::int64_t{problem.value_heads} * problem.value_size;
  ScanParams forward = group.forward_scan();
  const GradientParams gradients{
      .operands = forward.operands,
      .d_o = token_tensor(given.o),
      .residuals = {memory.residuals, problem.tokens * token_stride, token_stride, problem.value_size,
                    group.inputs.q.dtype},
      .d_q = token_tensor(wanted.q),
      .d_k = token_tensor(wanted.k),
      .d_g = token_tensor(wanted.g),
      .d_beta = token_tensor(wanted.beta),
      .d_v = token_tensor(wanted.v),
      .states = memory.states,
      .state_gradients = memory.state_gradients,
      .remainders = memory.remainders,
      .group_sums = memory.group_sums,
      .gate_partials = wanted.a_log.present() || wanted.dt_bias.present() ? memory.gate_partials : nullptr,
      .d_a_log = vector_tensor(wanted.a_log),
      .d_dt_bias = vector_tensor(wanted.dt_bias),
      .span_slots = static_cast<int>(span_slots(group))};

  ScanParams reverse = group.reverse_scan(forward, given);
  forward.result = gradients.residuals;
  forward.checkpoints = memory.states;
  forward.remainders = memory.remainders;
  reverse.result = gradients.d_v;
  reverse.checkpoints = memory.state_gradients;
  reverse.last_state = state_tensor(wanted.initial_state);

  const Schedule& schedule = memory.schedule;
  schedule.attach(forward, &reverse);
  schedule.scan(Task::offset, Task::gradient_offset, forward, reverse, stream);
  schedule.compose(Task::offset, forward, {}, stream);
  schedule.compose(Task::gradient_offset, reverse, {}, stream);
  schedule.scan(Task::checkpoints, Task::state_gradients, forward, reverse, stream);
  check_status(group.device.kernels.span_gradients(gradients, stream), "launch the spans' gradients");
}

}  // namespace

std::size_t chunk_backward_workspace_bytes(const Inputs& inputs, const Options& options) {
  const Call call(inputs, options);
  const Call first = first_group(call);
  return BackwardMemory(call, first, Arena()).bytes;
}

void chunk_backward(const Inputs& inputs, const Options& options, const OutputGradients& output_gradients,
                    const InputGradients& input_gradients, Workspace workspace, Stream stream) {
  const Call call(inputs, options);
  check_cuda_gradients(call.problem, inputs, output_gradients, input_gradients);
  const Call first = first_group(call);
  check_workspace(workspace, BackwardMemory(call, first, Arena()).bytes);

  const BackwardMemory memory(call, first, Arena(workspace));
  memory.schedule.plan(stream);
  const int heads = call.problem.key_heads;
  for (int head = 0; head < heads; head += first.problem.key_heads) {
    const HeadGroup group(call.problem, head, std::min(first.problem.key_heads, heads - head));
    run_group({group.of(inputs), options}, group.of(output_gradients), group.of(input_gradients), memory, stream);
  }
}

}  // namespace tercet::kda::cuda
