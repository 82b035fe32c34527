// The backward pass of one task: forward once for a state per span, then each span forward and back, last first.

#if defined(TERCET_KDA_CPU_BACKWARD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TERCET_KDA_CPU_BACKWARD_INL_H
#undef TERCET_KDA_CPU_BACKWARD_INL_H
#else
#define TERCET_KDA_CPU_BACKWARD_INL_H
#endif

#include <algorithm>

#include "cpu/chunk-inl.h"
#include "cpu/chunk_gradients-inl.h"
#include "cpu/kernels.h"
#include "cpu/tokens-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tercet::kda::cpu::HWY_NAMESPACE {

class BackwardPass {
 public:
  BackwardPass(const Task& task, const BackwardScratch& scratch)
      : task_(&task),
        scratch_(&scratch),
        reader_(task, scratch.dt_bias),
        state_{padded(task.problem->key_size), padded(task.problem->value_size)},
        prefetcher_(state_.rows * state_.columns) {}

  void run(const OutputGradients& from, const InputGradients& to, ParameterGradients parameters) {
    const Columns columns{0, task_->problem->value_size};
    const Index spans = divide_up(task_->sequence.length, kSpanTokens);
    load_state(*task_, task_->initial_state(), columns, scratch_->state);
    for (Index span = 0; span + 1 < spans; ++span) {
      copy(scratch_->state, state_, checkpoint(span));
      for (Index chunk = 0; chunk < kSpanChunks; ++chunk) {
        replay(range_of(span, chunk), scratch_->span.front().chunk);
        advance_state(scratch_->span.front().chunk, state_, scratch_->state, prefetcher_);
      }
    }

    load_state(*task_, task_->state(from.final_state, task_->number), columns, scratch_->state_gradient);
    fill({parameters.a_log, 0}, {1, state_.rows}, 0.0F);
    fill({parameters.dt_bias, 0}, {1, state_.rows}, 0.0F);
    for (Index span = spans - 1; span >= 0; --span) {
      if (span + 1 < spans) {
        copy(checkpoint(span), state_, scratch_->state);
      }
      for (Index chunk = record_span(span) - 1; chunk >= 0; --chunk) {
        reverse(range_of(span, chunk), scratch_->span[chunk], from, to, parameters);
      }
    }
    store_state(*task_, scratch_->state_gradient, columns, task_->state(to.initial_state, task_->number));
  }

 private:
  [[nodiscard]] Matrix checkpoint(Index span) const { return scratch_->checkpoints.from(span * state_.rows); }

  [[nodiscard]] TokenRange range_of(Index span, Index chunk) const {
    return chunk_at(*task_, (span * kSpanTokens) + (chunk * kChunkTokens));
  }

  /// The forward pass of a chunk, up to its updates.
  void replay(TokenRange range, const Chunk& chunk) {
    reader_.read<true>(range, chunk.tokens);
    reader_.pad(range.count, chunk.tokens);
    load_padded(task_->tokens(task_->inputs->v).from(range.first), {range.count, task_->problem->value_size},
                chunk.residuals);
    prefetcher_.clear();
    if (const TokenRange next = chunk_at(*task_, range.first + kChunkTokens); next.count > 0) {
      reader_.prefetch(next, {0, task_->problem->value_size}, prefetcher_);
    }
    prepare_chunk(chunk, state_.rows);
    multiply(plain(chunk.decayed_k, state_.rows), scratch_->state, {kChunkTokens, state_.columns}, scratch_->reads,
             prefetcher_);
    solve_updates(chunk, scratch_->reads, state_.columns);
  }

  /// Returns the number of chunks in the span.
  [[nodiscard]] Index record_span(Index span) {
    const Index chunks = std::min(kSpanChunks, divide_up(task_->sequence.length - (span * kSpanTokens), kChunkTokens));
    for (Index chunk = 0; chunk < chunks; ++chunk) {
      const BackwardScratch::Record& record = scratch_->span[chunk];
      transpose(scratch_->state, state_, record.transposed_state);
      replay(range_of(span, chunk), record.chunk);
      if (chunk + 1 < chunks) {
        advance_state(record.chunk, state_, scratch_->state, prefetcher_);
      }
    }
    return chunks;
  }

  void reverse(TokenRange range, const BackwardScratch::Record& record, const OutputGradients& from,
               const InputGradients& to, ParameterGradients parameters) {
    const ChunkGradients& gradients = scratch_->gradients;
    const Extent values{range.count, task_->problem->value_size};
    load_padded(task_->tokens(from.o).from(range.first), values, gradients.reads);
    prefetcher_.clear();
    for (const TensorView* view : {&to.q, &to.k, &to.g, &to.v}) {
      prefetcher_.add(task_->tokens(*view).from(range.first), range.count, view->shape[3]);
    }
    if (range.first > 0) {
      prefetcher_.add(task_->tokens(from.o).from(range.first - kChunkTokens), kChunkTokens, values.columns);
    }
    reverse_chunk(record, state_, *scratch_, prefetcher_);
    write_token_gradients(*task_, range, record.chunk.tokens, gradients, to, parameters);

    // v's gradient is beta times the update's.
    for (Index token = 0; token < range.count; ++token) {
      const Vector beta = splat(record.chunk.tokens.beta[token]);
      float* row = gradients.updates[token];
      for (Index at = 0; at < state_.columns; at += kLanes) {
        store(load(row + at) * beta, row + at);
      }
    }
    store_rows(gradients.updates, values, task_->tokens(to.v).from(range.first));
  }

  const Task* task_;
  const BackwardScratch* scratch_;
  TokenReader reader_;
  Extent state_;  ///< padded
  Prefetcher prefetcher_;
};

inline void chunk_backward(const Task& task, const OutputGradients& from, const InputGradients& to,
                           ParameterGradients parameters, const BackwardScratch& scratch) {
  BackwardPass(task, scratch).run(from, to, parameters);
}

}  // namespace tercet::kda::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
