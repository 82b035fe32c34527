#pragma once

#include "cuda/checkpoint.cuh"
#include "cuda/ptx/warp.cuh"
#include "cuda/scan/ring.cuh"
#include "cuda/scan/walk.cuh"

// The sequential part of the scan. The state stays in float32 accumulators, transposed: a warp holds 16 values
// by all K keys. Every tile here is 16 values by 16 tokens. The algebra is in docs/kda-kernels.md.

namespace tercet::kda::cuda {

template <class Variant, Pass kPass>
class StateScan {
  using T = typename Variant::Element;
  using Chip = typename Variant::Chip;
  static constexpr int kKeySize = Variant::kKeySize;

 public:
  __device__ StateScan(const ScanParams& params, ScanStorage<Variant>& storage, const Walk& walk, int warp)
      : params_(params), storage_(storage), walk_(walk), segment_(walk.segment), warp_(warp) {}

  __device__ __forceinline__ void run(RingCursor<Variant> ring) {
    load_first_state();
    if constexpr (kPass == Pass::forward) {
      for (int step = 0, stop; stop = store_wanted_states(step), step < segment_.chunks(); step = stop) {
        take_steps(ring, step, stop);
      }
    } else {
      take_steps(ring, 0, segment_.chunks());
    }
    store_state(walk_.last_state(params_));
  }

 private:
  using Reads = typename Chip::template Operand<T, 2 * kChunk, kKeySize>;
  using Writes = typename Chip::template Operand<T, kChunk, kKeySize>;
  using Rounded = uint32_t[kKeySize / 4];

  static constexpr int kSpanChunks = span_tokens(kKeySize) / kChunk;
  static constexpr int kEntry = kPass == Pass::reverse ? kSpanChunks - 1 : 0;  ///< a whole span's first chunk walked

  /// Where keys repeat, gradients are small differences of large terms. So the backward passes
  /// spend a second product on the rounding error of each operand that matters there.
  static constexpr bool kDoublesPrecision = kPass != Pass::forward;

  __device__ __forceinline__ void take_steps(RingCursor<Variant>& ring, int first_step, int end_step) {
    T* const results = row_of<T>(params_.result, segment_.batch, segment_.start + lane_ / 2, walk_.head) +
                       first_value() + lane_ % 2 * 8;
    const bool stores = kPass == Pass::forward || !walk_.summarizes();
#pragma unroll 1
    for (int step = first_step; step < end_step; ++step, ring.advance(1)) {
      const int chunk = walk_.chunk_at<kPass>(step);
      Rounded rounded;
      pack<T>(state_, rounded);
      const bool enters_span = kPass != Pass::forward && stores && (step == 0 || chunk % kSpanChunks == kEntry);
      if (enters_span) store_checkpoint(chunk, rounded);

      ring.wait_until_prepared();
      Chip::finish_products(state_);  // none is in flight, but unless told so here ptxas serialises the step
      FloatTile result;
      if constexpr (kPass == Pass::reverse) {
        start_reverse_step(ring.slot(), rounded, result);
      } else {
        start_forward_step(ring.slot(), rounded, result);
      }
      store_result(result, results + chunk * kChunk * params_.result.token_stride,
                   stores ? segment_.tokens_in(chunk) : 0);
      if (kPass == Pass::checkpoint && enters_span) store_remainder(chunk, result);
      Chip::finish_products(state_);
      visit_diagonal([](float& held, float& aside) { held += aside; });
      if constexpr (kDefersFirstDecay<T, kPass>) decay_state(ring.slot().first_decay);
      ring.release();
    }
  }

  /// Gives o, or for a checkpoint the residuals, and leaves the state's update in flight.
  __device__ __forceinline__ void start_forward_step(Slot<Variant>& slot, Rounded& rounded, FloatTile& result) {
    // What the state holds for each key and, in the second half, for each query.
    constexpr int kColumns = kPass == Pass::forward ? 2 * kChunk : kChunk;
    float recalled[kColumns / 2]{};
    Chip::start_products([&] { Reads(slot.reads).template contract_channels<kColumns>(rounded, recalled, false); },
                         rounded, recalled);
    __syncwarp();  // or ptxas would hold up the products with the loads that follow
    decay_state(slot.decay);
    visit_diagonal([](float& held, float& aside) { aside = held, held = 0; });
    PackedTile packed;
    FloatTile residual;
    float key_factor[4];
    load_values(slot, packed);
    unpack<T>(packed, residual);
    load_columns(slot.key_factor, key_factor);
    Chip::finish_products(recalled);

    // What each token's value adds to the state, and to the earlier tokens of the chunk.
#pragma unroll
    for (int i = 0; i < 8; ++i) residual[i] -= key_factor[column_of(i)] * recalled[i];
    solve(slot, residual);

    FloatTile written;
    PackedTile remainder;
    scale_columns(slot.write_factor, residual, written);
    pack<T>(written, packed);
    if constexpr (kPass == Pass::forward) {
      Chip::start_products([&] { Writes(slot.writes).contract_tokens(packed, state_); }, packed, state_);
      scale_columns(slot.query_factor, recalled + 8, result);
      PackedTile scores;
      load_triangle<false>(slot.scores, scores);
      add_triangular(result, packed, scores);
    } else {
      pack_remainder<T>(written, packed, remainder);
      const auto issue = [&] {
        Writes(slot.writes).contract_tokens(packed, state_);
        Writes(slot.writes).contract_tokens(remainder, state_);
      };
      Chip::start_products(issue, packed, remainder, state_);
#pragma unroll
      for (int i = 0; i < 8; ++i) result[i] = residual[i];
    }
  }

  /// The transpose of a forward step. Gives the gradient of v, short of its factor beta.
  __device__ __forceinline__ void start_reverse_step(Slot<Variant>& slot, Rounded& rounded, FloatTile& result) {
    const auto recall = [&](bool accumulate) {
      Writes(slot.writes).template contract_channels<kChunk>(rounded, result, accumulate);
    };
    Chip::start_products([&] { recall(false); }, rounded);
    Chip::finish_products(result);
    pack_remainder<T>(state_, rounded, rounded);
    Chip::start_products([&] { recall(true); }, rounded, result);
    decay_state(slot.decay);
    PackedTile d_o, scores;
    load_values(slot, d_o);
    load_triangle<true>(slot.scores, scores);
    Chip::finish_products(result);

    add_triangular(result, d_o, scores);
    scale_columns(slot.key_factor, result, result);
    solve(slot, result);

    FloatTile scaled;
    PackedTile through_keys, through_queries;
    scale_columns(slot.write_factor, result, scaled);
#pragma unroll
    for (float& element : scaled) element = -element;
    pack<T>(scaled, through_keys);
    unpack<T>(d_o, scaled);
    scale_columns(slot.query_factor, scaled, scaled);
    pack<T>(scaled, through_queries);
    const auto issue = [&] {
      Reads(slot.reads).contract_tokens(through_keys, state_);
      Reads(slot.reads).contract_tokens(through_queries, state_, kChunk);
    };
    Chip::start_products(issue, through_keys, through_queries, state_);
  }

  /// Tensor cores cut each product down to the accumulator's last bit. On a matrix's diagonal they are all small and of
  /// one sign, so the loss would gather, and the diagonal stands aside while they are added.
  template <class Visit>
  __device__ __forceinline__ void visit_diagonal(Visit visit) {
    if (kPass == Pass::checkpoint && walk_.task == Task::matrix) {
#pragma unroll
      for (int step = 0; step < kKeySize / 16; ++step) {
        if (16 * step != first_value()) continue;
#pragma unroll
        for (int i = 0; i < 4; ++i) visit(state_[8 * step + i / 2 * 6 + i % 2], diagonal_[i]);
      }
    }
  }

  __device__ __forceinline__ void decay_state(const float* decay) {
#pragma unroll
    for (int step = 0; step < kKeySize / 16; ++step) {
      scale_columns(decay + 16 * step, state_ + 8 * step, state_ + 8 * step);
    }
  }

  static __device__ __forceinline__ void scale_columns(const float* factors, const float* tile, float* scaled) {
    float columns[4];
    load_columns(factors, columns);
#pragma unroll
    for (int i = 0; i < 8; ++i) scaled[i] = tile[i] * columns[column_of(i)];
  }

  __device__ __forceinline__ void load_values(Slot<Variant>& slot, PackedTile& tile) const {
    load_blocks<true>(slot.values[warp_ / 4].piece(lane_ % 8 + lane_ / 16 * 8, warp_ % 4 * 2 + lane_ / 8 % 2), tile);
  }

  template <bool kTranspose>
  __device__ __forceinline__ void load_triangle(const Triangle& triangle, PackedTile& blocks) const {
    load_blocks<kTranspose>(&triangle.rows[min(lane_, 23)], blocks);
  }

  /// Mixes each token's column into the later ones, or in reverse into the earlier ones.
  static __device__ __forceinline__ void add_triangular(FloatTile& sums, const PackedTile& tile,
                                                        const PackedTile& triangle) {
    mma<T>(sums, tile, triangle[0], kPass == Pass::reverse ? triangle[1] : 0);
    mma<T>(sums + 4, tile, kPass == Pass::reverse ? 0 : triangle[1], triangle[2]);
  }

  /// Multiplies by the triangular inverse. Its unit diagonal is the accumulator, which is never rounded.
  __device__ __forceinline__ void solve(const Slot<Variant>& slot, FloatTile& tile) const {
    PackedTile rounded, remainder, inverse;
    load_triangle<kPass != Pass::reverse>(slot.inverse[0], inverse);
    pack<T>(tile, rounded);
    if constexpr (kDoublesPrecision) pack_remainder<T>(tile, rounded, remainder);
    add_triangular(tile, rounded, inverse);
    if constexpr (kDoublesPrecision) {
      add_triangular(tile, remainder, inverse);
      load_triangle<kPass != Pass::reverse>(slot.inverse[1], inverse);
      add_triangular(tile, rounded, inverse);
    }
  }

  /// Transposes through shared memory, so that each pair of lanes writes one token's 32-byte sector.
  __device__ __forceinline__ void store_result(const FloatTile& tile, T* destination, int tokens) const {
    uint4* const rows = storage_.result_rows[warp_];
    const auto swizzled = [](int row) { return row ^ (row & 8) / 2; };
    PackedTile packed;
    pack<T>(tile, packed);
    __syncwarp();
    store_blocks<true>(rows + swizzled(lane_), packed);
    __syncwarp();
    const int token = lane_ / 2;
    const uint4 row = rows[swizzled(token % 8 + lane_ % 2 * 8 + token / 8 * 16)];
    if (token < tokens) *reinterpret_cast<uint4*>(destination) = row;
  }

  __device__ __forceinline__ int span_slot(int chunk) const {
    return first_span_slot<kSpanChunks * kChunk>(params_.operands, segment_) + chunk / kSpanChunks;
  }

  __device__ __forceinline__ void store_remainder(int chunk, const FloatTile& residuals) const {
    PackedTile tile;
    pack<T>(residuals, tile);
    pack_remainder<T>(residuals, tile, tile);
    uint4* const tiles =
        checkpoint_of<kChunk>(static_cast<uint4*>(params_.remainders), params_.operands, span_slot(chunk), walk_.head);
    __stcs(tiles + checkpoint_tile<kChunk>(first_value() / 16, 0) + lane_, uint4{tile[0], tile[1], tile[2], tile[3]});
  }

  __device__ __forceinline__ void store_checkpoint(int chunk, const Rounded& rounded) const {
    uint4* const tiles = checkpoint_of<kKeySize>(static_cast<uint4*>(params_.checkpoints), params_.operands,
                                                 span_slot(chunk), walk_.head);
#pragma unroll
    for (int step = 0; step < kKeySize / 16; ++step) {
      __stcs(tiles + checkpoint_tile<kKeySize>(first_value() / 16, step) + lane_,
             uint4{rounded[4 * step], rounded[4 * step + 1], rounded[4 * step + 2], rounded[4 * step + 3]});
    }
  }

  __device__ __forceinline__ int first_value() const { return walk_.first_value + 16 * warp_; }

  /// Calls visit(address in the tensor, element in the registers) for this thread's part of the state.
  template <class Stored, class Visit>
  __device__ __forceinline__ void visit_state(const HeadState<Stored>& tensor, Visit visit) {
    if (tensor.data == nullptr) return;
    Stored* block = tensor.at(lane_ % 4 * 2, first_value() + lane_ / 4);
#pragma unroll
    for (int i = 0; i < kKeySize / 2; ++i) {
      visit(block + i % 2 * tensor.key_stride + i % 4 / 2 * 8 * tensor.value_stride, state_[i]);
      if (i % 4 == 3) block += 8 * tensor.key_stride;
    }
  }

  /// The same with two keys at a time, where they are adjacent: one at a time would use half of each sector.
  template <class Visit>
  __device__ __forceinline__ bool visit_state_pairs(const HeadState<float>& tensor, Visit visit) {
    if (tensor.data == nullptr || tensor.key_stride != 1) return false;
    float* const row = tensor.at(lane_ % 4 * 2, first_value() + lane_ / 4);
#pragma unroll
    for (int i = 0; i < kKeySize / 2; i += 2) {
      visit(*reinterpret_cast<float2*>(row + i % 4 / 2 * 8 * tensor.value_stride + i / 4 * 8), state_[i],
            state_[i + 1]);
    }
    return true;
  }

  __device__ __forceinline__ void load_first_state() {
    if (kPass == Pass::checkpoint && walk_.task == Task::matrix) {
      const int diagonal = first_value() + lane_ / 4 - lane_ % 4 * 2;
#pragma unroll
      for (int i = 0; i < kKeySize / 2; ++i) state_[i] = i / 4 * 8 + i % 2 - i % 4 / 2 * 8 == diagonal ? 1 : 0;
    } else {
      const HeadState<float> tensor = walk_.first_state(params_);
      if (visit_state_pairs(tensor, [](float2 stored, float& x, float& y) { x = stored.x, y = stored.y; })) return;
      visit_state(tensor, [](float* stored, float& held) { held = *stored; });
    }
  }

  __device__ __forceinline__ void store_state(const HeadState<float>& tensor) {
    if (visit_state_pairs(tensor, [](float2& stored, float x, float y) { stored = {x, y}; })) return;
    visit_state(tensor, [](float* stored, float held) { *stored = held; });
  }

  /// Stores the state wherever the caller wants the one before this step. Returns the next step that has such a state,
  /// or else the number of steps.
  __device__ __forceinline__ int store_wanted_states(int step) {
    int stop = segment_.chunks();
    if (params_.intermediate_states.data != nullptr && step < stop) {
      store_intermediate((segment_.offset / kChunk + step) / params_.chunks_per_intermediate);
      stop = min(stop, step + params_.chunks_per_intermediate);
    }
    const SlotTable& slots = params_.operands.slots;
#pragma unroll 1
    for (int first = 0; first < slots.save_slots.columns; first += kWarpSize) {
      const Save save = slots.save(segment_.sequence, first + lane_);
      const int save_step = walk_.step_of_position(save.position);
#pragma unroll 1
      for (uint32_t due = __ballot_sync(kAllLanes, save_step == step); due != 0; due &= due - 1) {
        store_state({params_.last_state, __shfl_sync(kAllLanes, save.slot, __ffs(due) - 1), walk_.head});
      }
      stop = __reduce_min_sync(kAllLanes, save_step > step ? min(save_step, stop) : stop);
    }
    return stop;
  }

  __device__ __forceinline__ int64_t first_intermediate() const {
    if (params_.first_intermediates != nullptr) return params_.first_intermediates[segment_.sequence];
    const auto count = [&](int sequence) {
      const int interval = params_.chunks_per_intermediate;
      return (segment_of_sequence(params_.operands, sequence).chunks() + interval - 1) / interval;
    };
    if (params_.operands.cu_seqlens.data == nullptr) return int64_t{segment_.sequence} * count(0);
    return sum_over_lanes<kWarpSize>(int64_t{lane_ < segment_.sequence ? count(lane_) : 0});
  }

  __device__ __forceinline__ void store_intermediate(int in_sequence) {
    const int64_t first = first_intermediate();
    if (first + in_sequence >= params_.intermediate_capacity) return;
    visit_state(HeadState<uint16_t>(params_.intermediate_states, first + in_sequence, walk_.head),
                [](uint16_t* stored, float held) { *stored = pack<T>(held, 0); });
  }

  const ScanParams& params_;
  ScanStorage<Variant>& storage_;
  const Walk& walk_;
  const Segment& segment_;
  const int warp_;
  const int lane_ = lane_index();
  float state_[kKeySize / 2]{};
  float diagonal_[4]{};  ///< the two blocks that hold it
};

}  // namespace tercet::kda::cuda
