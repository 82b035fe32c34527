#include "cpu/plan.h"

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>

namespace tercet::kda::cpu {
namespace {

constexpr int kMaxHeadSize = 256;
/// Elements of state, times tokens, that are worth waking a thread for.
constexpr double kWorkPerThread = 1U << 17U;
/// Every slice repeats the gates and the scores, so narrower ones gain nothing.
constexpr Index kMinSliceColumns = 32;

void check_limits(const Problem& problem, const Inputs& inputs, int threads) {
  if (inputs.q.dtype != DType::float32 && inputs.q.dtype != DType::bfloat16) {
    refuse("q", "be float32 or bfloat16 on the CPU", name_of(inputs.q.dtype));
  }
  const auto limit = [] { return "have a head size of at most " + std::to_string(kMaxHeadSize); };
  if (problem.key_size > kMaxHeadSize) {
    refuse("q", limit(), "K = " + std::to_string(problem.key_size));
  }
  if (problem.value_size > kMaxHeadSize) {
    refuse("v", limit(), "V = " + std::to_string(problem.value_size));
  }
  if (threads < 1) {
    refuse("threads", "be at least 1", std::to_string(threads));
  }
}

void divide_work(Plan& plan, int threads) {
  const Problem& problem = plan.problem;
  const double work = static_cast<double>((problem.batch * problem.tokens) + problem.sequences) * problem.value_heads *
                      static_cast<double>(padded(problem.key_size) * padded(problem.value_size));
  const auto useful = static_cast<Index>(std::clamp<double>(work / kWorkPerThread, 1, threads));
  plan.tasks = problem.sequences * problem.value_heads;
  plan.slice_columns = problem.value_size;
  if (plan.pass == Pass::chunk_forward && plan.tasks > 0 && plan.tasks < useful) {
    const Index columns = divide_up(problem.value_size, useful / plan.tasks);
    plan.slice_columns = divide_up(columns, kMinSliceColumns) * kMinSliceColumns;
    plan.slices = divide_up(problem.value_size, plan.slice_columns);
  }
  plan.team = {static_cast<int>(std::min(useful, plan.tasks * plan.slices)), threads};
}

Index scratch_bytes(Pass pass, const Problem& problem) {
  Arena counter;
  switch (pass) {
    case Pass::chunk_forward:
      ForwardScratch::carve(counter, problem);
      break;
    case Pass::chunk_backward:
      BackwardScratch::carve(counter, problem);
      break;
    case Pass::recurrent_forward:
      RecurrentScratch::carve(counter, problem);
      break;
  }
  return counter.used();
}

void lay_out(Plan& plan, Arena arena) {
  const Problem& problem = plan.problem;
  plan.sequences = arena.take<Sequence>(problem.sequences);
  plan.scratch_bytes = scratch_bytes(plan.pass, problem);
  plan.scratch = arena.take<std::byte>(plan.team.workers * plan.scratch_bytes);
  if (plan.pass == Pass::chunk_backward) {
    const Index pitch = padded(problem.key_size);
    const Index grouped_rows =
        problem.value_heads == problem.key_heads ? 0 : problem.batch * problem.tokens * problem.value_heads;
    plan.a_log_shares = {arena.take<float>(plan.tasks * pitch), pitch};
    plan.dt_bias_shares = {arena.take<float>(plan.tasks * pitch), pitch};
    plan.q_shares = {arena.take<float>(grouped_rows * pitch), pitch};
    plan.k_shares = {arena.take<float>(grouped_rows * pitch), pitch};
  }
  plan.workspace_bytes = static_cast<std::size_t>(arena.used());
}

Index boundary(const TensorView& boundaries, Index index) {
  const Index at = index * boundaries.strides[0];
  return boundaries.dtype == DType::int32 ? static_cast<const std::int32_t*>(boundaries.data)[at]
                                          : static_cast<const std::int64_t*>(boundaries.data)[at];
}

void check_boundaries(const Problem& problem, const TensorView& boundaries) {
  if (boundary(boundaries, 0) != 0) {
    refuse("cu_seqlens", "start at 0", std::to_string(boundary(boundaries, 0)));
  }
  for (Index index = 1; index <= problem.sequences; ++index) {
    if (boundary(boundaries, index) < boundary(boundaries, index - 1)) {
      refuse("cu_seqlens", "never decrease",
             std::to_string(boundary(boundaries, index)) + " after " + std::to_string(boundary(boundaries, index - 1)) +
                 ", at index " + std::to_string(index));
    }
  }
  if (const Index last = boundary(boundaries, problem.sequences); last != problem.tokens) {
    refuse("cu_seqlens", "end at T = " + std::to_string(problem.tokens), std::to_string(last));
  }
}

void check_at_most(std::string_view name, const IndexTable& table, Index sequence, Index most, std::string_view limit) {
  for (int column = 0; column < table.columns; ++column) {
    if (const Index value = table.at(sequence, column); value > most) {
      refuse(name, "be at most " + std::to_string(most) + ", " + std::string(limit),
             std::to_string(value) + " for sequence " + std::to_string(sequence));
    }
  }
}

void check_slot_values(const SlotTable& slots, Index sequence, Index length) {
  const Index last_slot = slots.pool_size - 1;
  check_at_most("slots", slots.own, sequence, last_slot, "the pool's last slot");
  check_at_most("initial_slots", slots.initial, sequence, last_slot, "the pool's last slot");
  check_at_most("save_slots", slots.save_slots, sequence, last_slot, "the pool's last slot");
  check_at_most("save_positions", slots.save_positions, sequence, length, "the sequence's length");
  check_at_most("num_accepted_tokens", slots.accepted_tokens, sequence, slots.own.columns, "the slots of a sequence");
  if (slots.accepted_tokens.present() && slots.accepted_tokens.at(sequence) < 1) {
    refuse("num_accepted_tokens", "be at least 1",
           std::to_string(slots.accepted_tokens.at(sequence)) + " for sequence " + std::to_string(sequence));
  }
  if (slots.per_token && length > slots.own.columns && !slots.is_padding(sequence)) {
    refuse("slots", "have a column for each of the " + std::to_string(length) + " tokens of a sequence",
           std::to_string(slots.own.columns));
  }
}

}  // namespace

Plan make_plan(Pass pass, const Inputs& inputs, const Options& options, int threads) {
  Plan plan;
  plan.pass = pass;
  plan.problem = check_inputs(inputs, options);
  plan.slots = SlotTable::of(inputs);
  check_limits(plan.problem, inputs, threads);
  divide_work(plan, threads);
  lay_out(plan, Arena());
  return plan;
}

void bind_plan(Plan& plan, const Inputs& inputs, Workspace workspace, Index state_interval) {
  const TensorView& boundaries = inputs.cu_seqlens;
  if (boundaries.present()) {
    check_boundaries(plan.problem, boundaries);
  }
  check_workspace(workspace, plan.workspace_bytes);
  lay_out(plan, Arena(workspace.data));

  Index states = 0;
  for (Index index = 0; index < plan.problem.sequences; ++index) {
    Sequence sequence{.batch = index, .length = plan.problem.tokens, .first_intermediate_state = states};
    if (boundaries.present()) {
      sequence.batch = 0;
      sequence.first_token = boundary(boundaries, index);
      sequence.length = boundary(boundaries, index + 1) - sequence.first_token;
    }
    if (plan.slots.own.present()) {
      check_slot_values(plan.slots, index, sequence.length);
    }
    plan.sequences[index] = sequence;
    states += divide_up(sequence.length, state_interval);
  }
}

}  // namespace tercet::kda::cpu
