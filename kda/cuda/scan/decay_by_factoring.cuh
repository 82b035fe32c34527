#pragma once

#include "cuda/activations.cuh"
#include "cuda/ptx/warp.cuh"
#include "cuda/scan/ring.cuh"

// Folds a chunk's decays into its queries and keys, for a gate that is bounded at -5 or above. It takes half the
// instructions of halving.
//
// With G the running sum of the log decays, the decay between tokens i > j is exp(G_i) exp(-G_j). Over 16 tokens each
// factor spans at most 2^116, which bfloat16 holds. A lane takes two channels of all 16 tokens, so the sum needs no
// shuffle.

namespace tercet::kda::cuda {

template <class Variant, Pass kPass>
class DecayByFactoring {
  using T = typename Variant::Element;
  static constexpr bool kHasQueries = kPass != Pass::checkpoint;
  /// Moves both factors away from the ends of the range, which leaves 2^50 for the size of q and k.
  static constexpr float kLog2Shift = 40;

 public:
  /// What the slot's reads must be multiplied by.
  static constexpr float kReadScale = 0x1p-40F;

  static __device__ __forceinline__ bool suits(const Operands& operands, const HeadGate& gate) {
    return !kIsHalf<T> && operands.gate == Gate::bounded && operands.lower_bound >= -5 &&
           operands.g.dtype != DType::float32 && gate.slope > 0;
  }

  /// A pair of gates of minus infinity, which decay nothing. The tokens that a last chunk lacks must have these.
  static constexpr uint32_t kNoDecay = 0xff80ff80U;

  __device__ explicit DecayByFactoring(const LoadedChunk<Variant>& chunk) : chunk_(chunk), slot_(chunk.slot) {}

  __device__ __forceinline__ void run(TokenProducts& products) {
#pragma unroll
    for (int i = 0; i < 12; ++i) products[i / 4][i % 4] = 0;
    __syncwarp();
#pragma unroll 1
    for (int block = 0; block < Slot<Variant>::kKeyBlocks; ++block) {
      // The keys' growing factor passes through the place of the writes, which are that times the chunk's decay.
      decay_tokens(block);
      __syncwarp();
      add_products(block, products);
      __syncwarp();
      store_writes(block);
    }
  }

 private:
  /// Takes each 128-byte row as an 8 x 8 block, so that a lane gets two channels of four tokens.
  __device__ __forceinline__ uint4* four_tokens(Block& block, int first) const {
    return block.pieces[first] + (first % 8 == 0 ? in_rows_ : in_rows_ ^ 4);
  }

  __device__ __forceinline__ int channel_position(int block) const { return 64 * block + fragment_order(2 * lane_); }

  __device__ __forceinline__ void decay_tokens(int block) {
    auto& read = slot_.reads[block];
    const HeadGate& gate = chunk_.gate;
    const float2 offset = *reinterpret_cast<const float2*>(chunk_.gate_offset + channel_position(block));
    float2 sum{};
#pragma unroll
    for (int first = 0; first < kChunk; first += 4) {
      PackedTile g, k, q;
      load_blocks(four_tokens(slot_.writes[block], first), g);
      load_blocks(four_tokens(read.k, first), k);
      if constexpr (kHasQueries) load_blocks(four_tokens(read.q, first), q);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 raw = unpack<T>(g[i]), key = unpack<T>(k[i]);
        const float2 shape{sigmoid2(raw.x * gate.slope + offset.x), sigmoid2(raw.y * gate.slope + offset.y)};
        sum.x += shape.x, sum.y += shape.y;
        const float2 log{fmaf(gate.gain, sum.x, kLog2Shift), fmaf(gate.gain, sum.y, kLog2Shift)};
        decayed_ = {fast_exp2(log.x), fast_exp2(log.y)};
        float2& grown = grown_keys_[first + i];
        grown = {key.x * fast_exp2(-log.x), key.y * fast_exp2(-log.y)};
        g[i] = pack<T>(grown.x, grown.y);
        k[i] = decay(key);
        if constexpr (kHasQueries) q[i] = decay(unpack<T>(q[i]));
      }
      store_blocks(four_tokens(slot_.writes[block], first), g);
      store_blocks(four_tokens(read.k, first), k);
      if constexpr (kHasQueries) store_blocks(four_tokens(read.q, first), q);
    }
    // The shift would round a slow gate away, and the state would gather that error.
    *reinterpret_cast<float2*>(slot_.decay + channel_position(block)) = {fast_exp2(gate.gain * sum.x),
                                                                         fast_exp2(gate.gain * sum.y)};
  }

  __device__ __forceinline__ uint32_t decay(float2 pair) const {
    return pack<T>(pair.x * decayed_.x, pair.y * decayed_.y);
  }

  __device__ __forceinline__ void add_products(int block, TokenProducts& products) const {
    auto& read = slot_.reads[block];
    Block& later = kHasQueries && lane_ / 8 % 2 == 1 ? read.q : read.k;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      PackedTile halves[2], earlier;  // a half is 8 keys above the same tokens' queries
      load_blocks(later.piece(lane_ % 8, 2 * step + lane_ / 16), halves[0]);
      load_blocks(later.piece(lane_ % 8 + 8, 2 * step + lane_ / 16), halves[1]);
      load_blocks(slot_.writes[block].piece(lane_ % 8 + lane_ / 16 * 8, 2 * step + lane_ / 8 % 2), earlier);
      mma<T>(products[0], halves[0], earlier[0], earlier[1]);
      mma<T>(products[1], halves[1], earlier[0], earlier[1]);
      mma<T>(products[2], halves[1], earlier[2], earlier[3]);
    }
  }

  __device__ __forceinline__ void store_writes(int block) const {
#pragma unroll
    for (int first = 0; first < kChunk; first += 4) {
      const float2* const keys = grown_keys_ + first;
      store_blocks(four_tokens(slot_.writes[block], first),
                   {decay(keys[0]), decay(keys[1]), decay(keys[2]), decay(keys[3])});
    }
  }

  const LoadedChunk<Variant>& chunk_;
  Slot<Variant>& slot_;
  const int lane_ = unhoistable_lane_index();
  const int in_rows_ = lane_ ^ (lane_ / 8);  ///< this lane's swizzled piece among four rows

  float2 decayed_;  ///< exp(G) of the latest token, shifted
  float2 grown_keys_[kChunk];
};

}  // namespace tercet::kda::cuda
