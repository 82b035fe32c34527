#include "tercet/kda/cpu.h"

#include <algorithm>
#include <cstddef>

#include "cpu/kernels.h"
#include "cpu/plan.h"
#include "cpu/threads.h"
#include "problem.h"

namespace tercet::kda::cpu {
namespace {

Task task_at(const Plan& plan, const Inputs& inputs, const Options& options, Index index) {
  const Index number = index / plan.problem.value_heads;
  return {
      &plan.problem, &inputs, &options, &plan.slots, plan.sequences[number], number, index % plan.problem.value_heads};
}

void write_zeros(const Task& task, Columns columns, const TensorView& o) {
  for (Index token = 0; token < task.sequence.length; ++token) {
    for (Index column = 0; column < columns.count; ++column) {
      task.tokens(o)[token].set(columns.first + column, 0);
    }
  }
}

/// The [B, T, HV, K] view of each value head's share of q's or k's gradient.
TensorView view_of_shares(const Problem& problem, Matrix shares) {
  const Index token_stride = problem.value_heads * shares.pitch;
  return {.data = shares.data,
          .dtype = DType::float32,
          .rank = 4,
          .shape = {problem.batch, problem.tokens, problem.value_heads, problem.key_size},
          .strides = {problem.tokens * token_stride, token_stride, shares.pitch, 1}};
}

void sum_head_groups(const Plan& plan, const Kernels& kernels, const InputGradients& gradients) {
  constexpr Index kBlockTokens = 64;
  const Problem& problem = plan.problem;
  const Index group = problem.value_heads / problem.key_heads;
  const Index tokens = problem.batch * problem.tokens;
  parallel_for(plan.team, divide_up(tokens, kBlockTokens), [&](int /*worker*/, Index block) {
    for (Index index = block * kBlockTokens; index < std::min(tokens, (block + 1) * kBlockTokens); ++index) {
      const Index batch = index / problem.tokens;
      const Index token = index % problem.tokens;
      for (Index head = 0; head < problem.key_heads; ++head) {
        const Index row = (index * problem.value_heads) + (head * group);
        kernels.sum_rows(plan.q_shares.from(row), group, problem.key_size,
                         tokens_of(gradients.q, batch, token, head)[0]);
        kernels.sum_rows(plan.k_shares.from(row), group, problem.key_size,
                         tokens_of(gradients.k, batch, token, head)[0]);
      }
    }
  });
}

/// Sums in the order of the sequences, so that the result does not depend on the threads.
void sum_parameter_shares(const Plan& plan, const InputGradients& gradients) {
  const Problem& problem = plan.problem;
  const auto sum_channel = [&](Matrix shares, Index head, Index channel) {
    double sum = 0;
    for (Index slot = 0; slot < problem.sequences; ++slot) {
      sum += shares[(slot * problem.value_heads) + head][channel];
    }
    return sum;
  };
  for (Index head = 0; head < problem.value_heads; ++head) {
    double a_log = 0;
    for (Index channel = 0; channel < problem.key_size; ++channel) {
      a_log += sum_channel(plan.a_log_shares, head, channel);
      if (gradients.dt_bias.present()) {
        const auto dt_bias = static_cast<float>(sum_channel(plan.dt_bias_shares, head, channel));
        vector_of(gradients.dt_bias).set((head * problem.key_size) + channel, dt_bias);
      }
    }
    if (gradients.a_log.present()) {
      vector_of(gradients.a_log).set(head, static_cast<float>(a_log));
    }
  }
}

}  // namespace

std::size_t chunk_forward_workspace_bytes(const Inputs& inputs, const Options& options, int threads) {
  return make_plan(Pass::chunk_forward, inputs, options, threads).workspace_bytes;
}

std::size_t chunk_backward_workspace_bytes(const Inputs& inputs, const Options& options, int threads) {
  return make_plan(Pass::chunk_backward, inputs, options, threads).workspace_bytes;
}

std::size_t recurrent_forward_workspace_bytes(const Inputs& inputs, const Options& options, int threads) {
  return make_plan(Pass::recurrent_forward, inputs, options, threads).workspace_bytes;
}

void chunk_forward(const Inputs& inputs, const Options& options, const Outputs& outputs, Workspace workspace,
                   int threads) {
  Plan plan = make_plan(Pass::chunk_forward, inputs, options, threads);
  check_outputs(plan.problem, inputs, outputs, false);
  bind_plan(plan, inputs, workspace, outputs.intermediate_states.present() ? outputs.state_interval : kChunkTokens);
  const Kernels& kernels = active_kernels();
  parallel_for(plan.team, plan.tasks * plan.slices, [&](int worker, Index item) {
    const Index first = item % plan.slices * plan.slice_columns;
    const Columns columns{first, std::min(plan.slice_columns, plan.problem.value_size - first)};
    if (const Task task = task_at(plan, inputs, options, item / plan.slices); plan.slots.is_padding(task.number)) {
      write_zeros(task, columns, outputs.o);
    } else {
      kernels.chunk_forward(task, columns, outputs, plan.scratch_of<ForwardScratch>(worker));
    }
  });
}

void chunk_backward(const Inputs& inputs, const Options& options, const OutputGradients& output_gradients,
                    const InputGradients& input_gradients, Workspace workspace, int threads) {
  Plan plan = make_plan(Pass::chunk_backward, inputs, options, threads);
  check_gradients(plan.problem, inputs, output_gradients, input_gradients);
  bind_plan(plan, inputs, workspace);
  const Kernels& kernels = active_kernels();

  const bool grouped = plan.problem.value_heads != plan.problem.key_heads;
  InputGradients per_value_head = input_gradients;
  if (grouped) {
    per_value_head.q = view_of_shares(plan.problem, plan.q_shares);
    per_value_head.k = view_of_shares(plan.problem, plan.k_shares);
  }
  parallel_for(plan.team, plan.tasks, [&](int worker, Index task) {
    kernels.chunk_backward(task_at(plan, inputs, options, task), output_gradients, per_value_head,
                           {plan.a_log_shares[task], plan.dt_bias_shares[task]},
                           plan.scratch_of<BackwardScratch>(worker));
  });
  if (grouped) {
    sum_head_groups(plan, kernels, input_gradients);
  }
  sum_parameter_shares(plan, input_gradients);
}

void recurrent_forward(const Inputs& inputs, const Options& options, const Outputs& outputs, Workspace workspace,
                       int threads) {
  Plan plan = make_plan(Pass::recurrent_forward, inputs, options, threads);
  check_outputs(plan.problem, inputs, outputs, true);
  bind_plan(plan, inputs, workspace);
  const Kernels& kernels = active_kernels();
  parallel_for(plan.team, plan.tasks, [&](int worker, Index item) {
    if (const Task task = task_at(plan, inputs, options, item); plan.slots.is_padding(task.number)) {
      write_zeros(task, {0, plan.problem.value_size}, outputs.o);
    } else {
      kernels.recurrent_forward(task, outputs, plan.scratch_of<RecurrentScratch>(worker));
    }
  });
}

const char* vector_target() { return active_kernels().target; }

}  // namespace tercet::kda::cpu
