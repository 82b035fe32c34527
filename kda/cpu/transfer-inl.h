// Moves rows between a caller's tensors, of any type and strides, and padded float matrices.

#if defined(TERCET_KDA_CPU_TRANSFER_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TERCET_KDA_CPU_TRANSFER_INL_H
#undef TERCET_KDA_CPU_TRANSFER_INL_H
#else
#define TERCET_KDA_CPU_TRANSFER_INL_H
#endif

#include <algorithm>
#include <cstdint>

#include "cpu/elements.h"
#include "cpu/kernels.h"
#include "cpu/matrix-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tercet::kda::cpu::HWY_NAMESPACE {

using Halves = hn::Rebind<std::uint16_t, Floats>;
using Words = hn::Rebind<std::int32_t, Floats>;
using UnsignedWords = hn::Rebind<std::uint32_t, Floats>;

HWY_INLINE Vector load_bfloat16(const std::uint16_t* from) {
  return hn::BitCast(Floats(), hn::ShiftLeft<16>(hn::PromoteTo(UnsignedWords(), hn::LoadU(Halves(), from))));
}

/// Rounds as to_bfloat16 does. Older versions of Highway truncate.
HWY_INLINE void store_bfloat16(Vector vector, std::uint16_t* to) {
  const UnsignedWords words;
  const auto bits = hn::BitCast(words, vector);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(words, 1U));
  const auto rounded = hn::ShiftRight<16>(bits + hn::Set(words, 0x7FFFU) + odd);
  const auto result = hn::IfThenElse(hn::RebindMask(words, hn::IsNaN(vector)), hn::Set(words, 0x7FC0U), rounded);
  hn::StoreU(hn::DemoteTo(Halves(), hn::BitCast(Words(), result)), Halves(), to);
}

/// How many of a row's first elements can move as vectors.
HWY_INLINE Index vector_columns(Row row, Index size) {
  return row.stride == 1 && row.dtype != DType::float16 ? size - (size % kLanes) : 0;
}

/// Pads each row with zeros.
HWY_NOINLINE inline void load_rows(Rows from, Extent extent, Matrix to) {
  const Index whole = vector_columns(from.first, extent.columns);
  for (Index index = 0; index < extent.rows; ++index) {
    const Row row = from[index];
    float* out = to[index];
    for (Index at = 0; at < whole; at += kLanes) {
      store(row.dtype == DType::float32 ? load(static_cast<const float*>(row.data) + at)
                                        : load_bfloat16(static_cast<const std::uint16_t*>(row.data) + at),
            out + at);
    }
    for (Index at = whole; at < padded(extent.columns); at += kLanes) {
      store(zero(), out + at);
    }
    for (Index at = whole; at < extent.columns; ++at) {
      out[at] = row.get(at);
    }
  }
}

HWY_NOINLINE inline void store_rows(Matrix from, Extent extent, Rows to) {
  const Index whole = vector_columns(to.first, extent.columns);
  for (Index index = 0; index < extent.rows; ++index) {
    const Row row = to[index];
    const float* in = from[index];
    for (Index at = 0; at < whole; at += kLanes) {
      if (row.dtype == DType::float32) {
        store(load(in + at), static_cast<float*>(row.data) + at);
      } else {
        store_bfloat16(load(in + at), static_cast<std::uint16_t*>(row.data) + at);
      }
    }
    for (Index at = whole; at < extent.columns; ++at) {
      row.set(at, in[at]);
    }
  }
}

/// Also pads with rows of zeros, up to a whole chunk or a state's padded height.
inline void load_padded(Rows from, Extent extent, Matrix to) {
  load_rows(from, extent, to);
  fill(to.from(extent.rows), {padded(extent.rows) - extent.rows, padded(extent.columns)}, 0.0F);
}

/// Whether a state is stored value-first, in whole squares.
HWY_INLINE bool is_transposed(Rows state, Extent extent) {
  return state.stride == 1 && state.first.dtype == DType::float32 && extent.rows == padded(extent.rows) &&
         extent.columns == padded(extent.columns);
}

/// Loads some columns of a task's state, which is zero if `whole` is absent.
inline void load_state(const Task& task, Rows whole, Columns columns, Matrix to) {
  const Extent extent{task.problem->key_size, columns.count};
  if (!whole.present()) {
    fill(to, {padded(extent.rows), padded(extent.columns)}, 0.0F);
  } else if (const Rows state = whole.from(0, columns.first); is_transposed(state, extent)) {
    transpose({static_cast<float*>(state.first.data), state.first.stride}, {extent.columns, extent.rows}, to);
  } else {
    load_padded(state, extent, to);
  }
}

inline void store_state(const Task& task, Matrix from, Columns columns, Rows whole) {
  const Extent extent{task.problem->key_size, columns.count};
  if (!whole.present()) {
    return;
  }
  if (const Rows state = whole.from(0, columns.first); is_transposed(state, extent)) {
    transpose(from, extent, {static_cast<float*>(state.first.data), state.first.stride});
  } else {
    store_rows(from, extent, state);
  }
}

inline void sum_rows(Matrix rows, Index count, Index size, Row sum) {
  for (Index row = 1; row < count; ++row) {
    for (Index at = 0; at < size; at += kLanes) {
      store(load(rows[0] + at) + load(rows[row] + at), rows[0] + at);
    }
  }
  store_rows(rows, {1, size}, {sum, 0});
}

}  // namespace tercet::kda::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
