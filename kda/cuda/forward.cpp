// Prefill and decoding.

#include <cstddef>
#include <cstdint>

#include "cuda/call.h"
#include "cuda/limits.h"
#include "cuda/schedule.h"
#include "cuda/status.h"
#include "tercet/kda/cuda.h"

namespace tercet::kda::cuda {
namespace {

struct ForwardMemory {
  ForwardMemory(const Call& call, Arena arena)
      : schedule(call, Goal::first_states, call.problem.value_heads, false, arena),
        first_intermediates(arena.take<std::int64_t>(call.has_many_packed() ? call.problem.sequences : 0)),
        bytes(arena.used()) {}

  Schedule schedule;
  std::int64_t* first_intermediates;
  std::size_t bytes;
};

}  // namespace

std::size_t chunk_forward_workspace_bytes(const Inputs& inputs, const Options& options) {
  const Call call(inputs, options);
  return ForwardMemory(call, Arena()).bytes;
}

void chunk_forward(const Inputs& inputs, const Options& options, const Outputs& outputs, Workspace workspace,
                   Stream stream) {
  const Call call(inputs, options);
  check_cuda_outputs(call.problem, inputs, outputs, false);
  check_workspace(workspace, ForwardMemory(call, Arena()).bytes);
  if (call.problem.sequences == 0) {
    return;
  }
  const ForwardMemory memory(call, Arena(workspace));
  const Schedule& schedule = memory.schedule;
  ScanParams scan = call.forward_scan();
  schedule.attach(scan, nullptr);
  scan.result = token_tensor(outputs.o);
  scan.last_state = state_tensor(outputs.final_state);
  scan.intermediate_states = state_tensor(outputs.intermediate_states);
  scan.intermediate_capacity = outputs.intermediate_states.shape[0];
  scan.chunks_per_intermediate = outputs.state_interval / kChunk;
  if (outputs.intermediate_states.present() && call.has_many_packed()) {
    scan.first_intermediates = memory.first_intermediates;
    check_status(launch_number_intermediates(scan, stream), "number the intermediate states");
  }

  schedule.plan(stream);
  schedule.scan(Task::offset, Task::matrix, scan, scan, stream);
  schedule.compose(Task::offset, scan, {}, stream);
  schedule.scan(Task::outputs, Task::outputs, scan, scan, stream);
  if (inputs.slots.save_slots.present()) {
    const RecurrentParams saves{scan.operands, scan.result, scan.last_state, scan.last_state, true};
    check_status(call.device.kernels.recurrent(saves, stream), "finish the saved states");
  }
}

void recurrent_forward(const Inputs& inputs, const Options& options, const Outputs& outputs, Stream stream) {
  const Call call(inputs, options);
  check_cuda_outputs(call.problem, inputs, outputs, true);
  if (call.problem.sequences == 0) {
    return;
  }
  const RecurrentParams params{call.operands(), token_tensor(outputs.o), state_tensor(inputs.initial_state),
                               state_tensor(outputs.final_state), false};
  check_status(call.device.kernels.recurrent(params, stream), "launch the recurrence");
}

}  // namespace tercet::kda::cuda
