#include "cuda/schedule.h"

#include <algorithm>

#include "cuda/limits.h"
#include "cuda/status.h"

namespace tercet::kda::cuda {

Schedule::Schedule(const Call& call, Goal goal, std::int64_t walks, bool has_reverse, Arena& arena)
    : call_(&call), goal_(goal) {
  const Problem& problem = call.problem;
  const int block_values = values_per_block(problem.key_size);
  const std::int64_t blocks = walks * ((problem.value_size + block_values - 1) / block_values);
  const SplitRule rule{static_cast<int>(call.device.multiprocessors / blocks), call.options.batch_invariant,
                       !has_reverse};

  const std::int64_t chunks = most_parts(problem, call.inputs, kChunk);
  const bool is_packed = call.inputs.cu_seqlens.present();
  std::int64_t pieces = 0;
  if (is_packed) {
    pieces = rule.most_pieces(problem.sequences, chunks);
  } else if (chunks > 0) {
    const int each = rule.split(static_cast<int>(chunks / problem.sequences), chunks).pieces;
    pieces = each > 1 ? each * problem.sequences : 0;
  }
  const Plan plan{
      .rule = rule, .most_chunks = chunks, .may_split = pieces > 0, .summarizes_unsplit = goal != Goal::first_states};
  const bool has_entries =
      problem.sequences > kFewSequences && (is_packed || plan.may_split || plan.summarizes_unsplit);
  const auto list = [&](bool of_summaries, std::int64_t size) {
    return SegmentList{plan, of_summaries, static_cast<int>(size), arena.take<Segment>(has_entries ? size : 0)};
  };
  segments_ = list(false, problem.sequences + pieces);
  pieces_ = list(true, plan.summarizes_unsplit ? segments_.size : pieces);

  const std::int64_t rows = std::int64_t{pieces_.size} * problem.value_heads * problem.key_size;
  offsets_ = arena.take<float>(rows * problem.value_size);
  matrices_ = arena.take<float>(rows * problem.key_size);
  gradient_offsets_ = arena.take<float>(has_reverse ? rows * problem.value_size : 0);
}

void Schedule::plan(cudaStream_t stream) const {
  if (segments_.entries != nullptr) {
    check_status(launch_plan({call_->operands(), segments_, pieces_}, stream), "launch the planner");
  }
}

StateTensor Schedule::piece_tensor(float* data, int columns) const {
  const Problem& problem = call_->problem;
  const std::int64_t head_stride = std::int64_t{problem.key_size} * columns;
  return {data, problem.value_heads * head_stride, head_stride, 1, problem.key_size};
}

void Schedule::attach(ScanParams& forward, ScanParams* reverse) const {
  forward.piece_states = piece_tensor(offsets_, call_->problem.value_size);
  forward.piece_matrices = piece_tensor(matrices_, call_->problem.key_size);
  if (reverse != nullptr) {
    reverse->piece_states = piece_tensor(gradient_offsets_, call_->problem.value_size);
    reverse->piece_matrices = forward.piece_matrices;
  }
}

void Schedule::scan(Task first, Task last, const ScanParams& forward, const ScanParams& reverse,
                    cudaStream_t stream) const {
  const Operands& operands = forward.operands;
  const SegmentList& segments = first >= Task::offset ? pieces_ : segments_;
  const int tasks = static_cast<int>(last) - static_cast<int>(first) + 1;
  // Narrow blocks each prepare every chunk, but are quicker. Values never mix, so the width changes no result.
  const int columns = first >= Task::offset ? std::max(operands.value_size, operands.key_size) : operands.value_size;
  const std::int64_t narrow_blocks =
      std::int64_t{segments.size} * tasks * operands.value_heads * (columns / kMinValueSize);
  const int block_values =
      narrow_blocks <= call_->device.multiprocessors ? kMinValueSize : values_per_block(operands.key_size);
  const ScanGrid grid{.segments = segments,
                      .first_task = first,
                      .tasks = tasks,
                      .goal = goal_,
                      .block_values = block_values,
                      .parts = (columns + block_values - 1) / block_values,
                      .shared_bytes = call_->device.shared_bytes};
  if (grid.segments.size > 0) {
    check_status(call_->device.kernels.scans(grid, forward, reverse, stream), "launch a scan");
  }
}

void Schedule::compose(Task task, const ScanParams& direction, const TensorView& whole, cudaStream_t stream) const {
  const Operands& operands = direction.operands;
  const ComposeParams params{.operands = operands,
                             .pieces = pieces_,
                             .task = task,
                             .columns = task == Task::matrix ? operands.key_size : operands.value_size,
                             .first_state = goal_ == Goal::first_states ? direction.first_state : StateTensor{},
                             .piece_states = direction.piece_states,
                             .piece_matrices = direction.piece_matrices,
                             .whole = state_tensor(whole)};
  if (pieces_.size > 0) {
    check_status(launch_compose(params, stream), "compose the pieces");
  }
}

}  // namespace tercet::kda::cuda
