#pragma once

#include <cstdint>

#include "host_device.h"
#include "tercet/kda/arguments.h"

// Which states a sequence reads and writes. No value of an index leads outside the pool.

namespace tercet::kda {

constexpr int kNoSlot = -1;

/// [N] or [N, M] integers; absent if `columns` is 0.
struct IndexTable {
  const void* data = nullptr;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;
  int columns = 0;
  bool wide = false;

  static IndexTable of(const TensorView& view) {
    const int width = view.rank == 2 ? static_cast<int>(view.shape[1]) : view.rank;
    return {view.data, view.strides[0], view.strides[1], width, view.dtype == DType::int64};
  }

  [[nodiscard]] TERCET_HOST_DEVICE bool present() const { return columns > 0; }

  [[nodiscard]] TERCET_HOST_DEVICE std::int64_t at(std::int64_t row, std::int64_t column = 0) const {
    const std::int64_t index = (row * row_stride) + (column * column_stride);
    return wide ? static_cast<const std::int64_t*>(data)[index] : static_cast<const std::int32_t*>(data)[index];
  }
};

/// A state that the caller wants kept: the one after `position` tokens of a sequence.
struct Save {
  std::int64_t position = -1;
  int slot = kNoSlot;
};

/// Without a pool, sequence n has slot n.
struct SlotTable {
  IndexTable own, accepted_tokens, initial, save_positions, save_slots;
  int pool_size = 0;
  bool per_token = false;

  static SlotTable of(const Inputs& inputs) {
    const Slots& slots = inputs.slots;
    return {IndexTable::of(slots.own),
            IndexTable::of(slots.accepted_tokens),
            IndexTable::of(slots.initial),
            IndexTable::of(slots.save_positions),
            IndexTable::of(slots.save_slots),
            static_cast<int>(inputs.initial_state.shape[0]),
            slots.own.rank == 2};
  }

  [[nodiscard]] TERCET_HOST_DEVICE bool is_padding(std::int64_t sequence) const {
    return own_slot(sequence) == kNoSlot;
  }

  [[nodiscard]] TERCET_HOST_DEVICE int initial_slot(std::int64_t sequence) const {
    return initial.present() ? in_pool(initial.at(sequence)) : own_slot(sequence);
  }

  /// An empty sequence does not write its own state back, since engines pad batches with any slot.
  [[nodiscard]] TERCET_HOST_DEVICE int final_slot(std::int64_t sequence, bool is_empty) const {
    const int slot = own_slot(sequence);
    return per_token || (own.present() && is_empty && slot == initial_slot(sequence)) ? kNoSlot : slot;
  }

  [[nodiscard]] TERCET_HOST_DEVICE int slot_after(std::int64_t sequence, std::int64_t token) const {
    return per_token && token < own.columns ? in_pool(own.at(sequence, token)) : kNoSlot;
  }

  /// The position is negative for an unused entry.
  [[nodiscard]] TERCET_HOST_DEVICE Save save(std::int64_t sequence, int index) const {
    const int slot = index < save_slots.columns ? in_pool(save_slots.at(sequence, index)) : kNoSlot;
    return slot == kNoSlot ? Save{} : Save{save_positions.at(sequence, index), slot};
  }

 private:
  [[nodiscard]] TERCET_HOST_DEVICE int in_pool(std::int64_t slot) const {
    return slot >= 0 && slot < pool_size ? static_cast<int>(slot) : kNoSlot;
  }

  [[nodiscard]] TERCET_HOST_DEVICE int own_slot(std::int64_t sequence) const {
    if (!own.present()) {
      return static_cast<int>(sequence);
    }
    const std::int64_t accepted = accepted_tokens.present() ? accepted_tokens.at(sequence) : 1;
    return accepted >= 1 && accepted <= own.columns ? in_pool(own.at(sequence, accepted - 1)) : kNoSlot;
  }
};

}  // namespace tercet::kda
