#include "cuda/transition.h"

#include <array>
#include <cstdint>

#include "cuda/call.h"
#include "cuda/limits.h"
#include "cuda/schedule.h"

namespace tercet::kda::cuda {
namespace {

/// Each piece is walked for its matrix, and for one of its offsets.
Schedule make_schedule(const Call& call, Goal goal, Arena& arena) {
  return {call, goal, std::int64_t{2} * call.problem.value_heads, true, arena};
}

std::size_t count_bytes(const Call& call) {
  Arena counter;
  make_schedule(call, Goal::transition, counter);
  return counter.used();
}

void check_result(const char* name, const TensorView& view, const Problem& problem, int columns) {
  const std::array<std::int64_t, TensorView::kMaxRank> shape{problem.sequences, problem.value_heads, problem.key_size,
                                                             columns};
  if (view.rank != 4 || view.shape != shape || view.dtype != DType::float32) {
    refuse(name, "be float32, with a state for each sequence and head", "another tensor");
  }
}

}  // namespace

std::size_t transition_workspace_bytes(const Inputs& inputs, const Options& options) {
  return count_bytes({inputs, options});
}

void find_transition(const Inputs& inputs, const Options& options, const Transition& transition, Workspace workspace,
                     Stream stream) {
  const Call call(inputs, options);
  check_result("the matrix", transition.matrix, call.problem, call.problem.key_size);
  check_result("final_state", transition.final_state, call.problem, call.problem.value_size);
  check_workspace(workspace, count_bytes(call));
  Arena arena(workspace);
  const Schedule schedule = make_schedule(call, Goal::transition, arena);
  ScanParams scan = call.forward_scan();
  schedule.attach(scan, nullptr);
  schedule.plan(stream);
  schedule.scan(Task::offset, Task::matrix, scan, scan, stream);
  schedule.compose(Task::offset, scan, transition.final_state, stream);
  schedule.compose(Task::matrix, scan, transition.matrix, stream);
}

void find_state_gradient(const Inputs& inputs, const Options& options, const OutputGradients& output_gradients,
                         const TensorView& initial_state, Workspace workspace, Stream stream) {
  const Call call(inputs, options);
  check_cuda_outputs(call.problem, inputs,
                     {.o = output_gradients.o, .final_state = output_gradients.final_state, .intermediate_states = {}},
                     false);
  check_result("the gradient of initial_state", initial_state, call.problem, call.problem.value_size);
  check_workspace(workspace, count_bytes(call));
  Arena arena(workspace);
  const Schedule schedule = make_schedule(call, Goal::state_gradient, arena);
  ScanParams forward = call.forward_scan();
  ScanParams reverse = call.reverse_scan(forward, output_gradients);
  schedule.attach(forward, &reverse);
  schedule.plan(stream);
  schedule.scan(Task::matrix, Task::gradient_offset, forward, reverse, stream);
  schedule.compose(Task::gradient_offset, reverse, initial_state, stream);
}

}  // namespace tercet::kda::cuda
