// The chunked forward pass of one task.

#if defined(TERCET_KDA_CPU_FORWARD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TERCET_KDA_CPU_FORWARD_INL_H
#undef TERCET_KDA_CPU_FORWARD_INL_H
#else
#define TERCET_KDA_CPU_FORWARD_INL_H
#endif

#include <algorithm>

#include "cpu/chunk-inl.h"
#include "cpu/kernels.h"
#include "cpu/tokens-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tercet::kda::cpu::HWY_NAMESPACE {

inline void write_intermediate_state(const Task& task, Columns columns, const Outputs& outputs, Index token,
                                     Matrix state) {
  const TensorView& states = outputs.intermediate_states;
  if (!states.present() || token % outputs.state_interval != 0) {
    return;
  }
  const Index slot = task.sequence.first_intermediate_state + (token / outputs.state_interval);
  if (slot < states.shape[0]) {
    store_rows(state, {task.problem->key_size, columns.count},
               state_of(states, slot, task.head).from(0, columns.first));
  }
}

/// Writes the states wanted after `token` tokens. Returns the next such position, or else the sequence's length.
inline Index write_saves(const Task& task, Columns columns, const Outputs& outputs, Index token, Matrix state) {
  Index next = task.sequence.length;
  for (int index = 0; index < task.slots->save_slots.columns; ++index) {
    const Save save = task.slots->save(task.number, index);
    if (save.position == token) {
      store_state(task, state, columns, task.state(outputs.final_state, save.slot));
    } else if (save.position > token) {
      next = std::min(next, save.position);
    }
  }
  return next;
}

inline void chunk_forward(const Task& task, Columns columns, const Outputs& outputs, const ForwardScratch& scratch) {
  const Extent state{padded(task.problem->key_size), padded(columns.count)};
  const Chunk& chunk = scratch.chunk;
  const TokenReader reader(task, scratch.dt_bias);
  Prefetcher prefetcher(state.rows * state.columns);
  load_state(task, task.initial_state(), columns, scratch.state);

  Index stop = write_saves(task, columns, outputs, 0, scratch.state);
  for (Index first = 0; first < task.sequence.length;) {
    const TokenRange range{first, std::min(kChunkTokens, stop - first)};
    const Extent values{range.count, columns.count};
    write_intermediate_state(task, columns, outputs, first, scratch.state);
    reader.read<false>(range, chunk.tokens);
    reader.pad(range.count, chunk.tokens);
    load_padded(task.tokens(task.inputs->v).from(first, columns.first), values, chunk.residuals);

    prefetcher.clear();
    if (const TokenRange next = chunk_at(task, first + range.count); next.count > 0) {
      reader.prefetch(next, columns, prefetcher);
      prefetcher.add(task.tokens(outputs.o).from(next.first, columns.first), next.count, columns.count);
    }
    prepare_chunk(chunk, state.rows);
    multiply(plain(chunk.decayed_q, state.rows), scratch.state, {2 * kChunkTokens, state.columns}, scratch.reads,
             prefetcher);
    solve_updates(chunk, scratch.reads.from(kChunkTokens), state.columns);
    add_own_updates(chunk, scratch.reads, state.columns);
    store_rows(scratch.reads, values, task.tokens(outputs.o).from(first, columns.first));
    advance_state(chunk, state, scratch.state, prefetcher);
    first += range.count;
    if (first == stop) {
      stop = write_saves(task, columns, outputs, first, scratch.state);
    }
  }

  store_state(task, scratch.state, columns, task.final_state(outputs));
}

}  // namespace tercet::kda::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
