#pragma once

#include "cuda/activations.cuh"
#include "cuda/ptx/warp.cuh"
#include "cuda/scan/decay_by_factoring.cuh"
#include "cuda/scan/decay_by_halving.cuh"
#include "cuda/scan/ring.cuh"

// Everything about a chunk that does not depend on the state, by one warp, in place.
//
// A lane holds the tokens `row` and `row` + 8, its two "halves".

namespace tercet::kda::cuda {

template <class Variant, Pass kPass>
class ChunkPreparer {
  using T = typename Variant::Element;
  static constexpr int kKeySize = Variant::kKeySize;
  static constexpr bool kHasQueries = kPass != Pass::checkpoint;
  using Halves = float[2][4];
  using Factoring = DecayByFactoring<Variant, kPass>;

 public:
  __device__ ChunkPreparer(const Operands& operands, const LoadedChunk<Variant>& chunk, float (*key_products)[8])
      : operands_(operands), chunk_(chunk), key_products_(key_products), slot_(chunk.slot), tokens_(chunk.tokens) {}

  /// `beta_bits` is the raw beta of token lane % 16.
  __device__ __forceinline__ void run(uint32_t beta_bits) {
    const bool factors = Factoring::suits(operands_, chunk_.gate);
    if (tokens_ < kChunk) clear_missing_tokens(factors ? Factoring::kNoDecay : 0);
    measure_norms();
    float read_scale = 1;
    if (factors) {
      Factoring(chunk_).run(products_);
      read_scale = Factoring::kReadScale;
    } else {
      DecayByHalving<Variant, kPass>(chunk_, shifts_).run(operands_.g.dtype, products_);
    }
    const float beta = activate_beta(operands_.beta_form, to_float(beta_bits, operands_.beta.dtype));
    store_products(lane_ % kChunk < tokens_ ? beta : 0, read_scale);
    __syncwarp();
    invert();
  }

 private:
  /// Whole chunks are loaded, so the last one holds other tokens, which may be anything.
  __device__ void clear_missing_tokens(uint32_t gate_bits) {
    const int gate_blocks = kKeySize * size_of(operands_.g.dtype) / kBlockRowBytes;
    const auto clear = [&](Block& block, uint32_t bits = 0) {
#pragma unroll 1
      for (int token = tokens_ + lane_ / 8; token < kChunk; token += 4)
        block.pieces[token][lane_ % 8] = {bits, bits, bits, bits};
    };
    for (auto& read : slot_.reads) clear(read.k), clear(read.q);
    for (Block& block : slot_.values) clear(block);
    for (int i = 0; i < gate_blocks; ++i) clear(slot_.gate_blocks()[i], gate_bits);
    __syncwarp();
  }

  /// q and k enter the products as they came, and their norms scale the float32 results: one rounding fewer.
  __device__ __forceinline__ void measure_norms() {
    Halves by_k{}, by_q{};
#pragma unroll
    for (int piece = 0; piece < kKeySize / 8; ++piece) {
      auto& read = slot_.reads[piece / 8];
      PackedTile blocks;  // k and q of the first half, then of the second
      load_blocks((kHasQueries && lane_ / 8 % 2 == 1 ? read.q : read.k).piece(lane_ % 8 + lane_ / 16 * 8, piece % 8),
                  blocks);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t k = blocks[2 * half], q = blocks[2 * half + 1];
        mma_narrow<T>(by_k[half], k, q, k);
        if constexpr (kHasQueries) mma_narrow<T>(by_q[half], k, q, q);
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      key_factor_[half] = norm_factor(operands_, row_diagonal(by_k[half]));
      query_factor_[half] = norm_factor(operands_, row_diagonal(by_q[half] + 2));
      own_score_[half] = row_diagonal(by_k[half] + 2);
      if constexpr (kIsHalf<T>) {
        shifts_.key[half] = take_power_of_two(key_factor_[half]);
        shifts_.query[half] = take_power_of_two(query_factor_[half]);
        own_score_[half] *= shifts_.key[half] * shifts_.query[half];
      }
      query_factor_[half] *= operands_.scale;
    }
  }

  /// float16 has too little range for operands of any length, so they take their factor's exponent, which is exact.
  static __device__ __forceinline__ float take_power_of_two(float& factor) {
    const uint32_t bits = __float_as_uint(factor);
    factor = __uint_as_float((bits & 0x007fffffU) | 0x3f800000U);
    return __uint_as_float(bits & 0x7f800000U);
  }

  /// Selecting, unlike masking by multiplication, leaves no trace of a later token.
  __device__ __forceinline__ float below_diagonal(int block, int i) const {
    return block == 1 || lane_ % 4 * 2 + i % 2 < row_ ? products_[block][i] : 0;
  }

  /// Stores the factors, the scores, and the matrix to invert: A diag(beta), or in reverse diag(beta) A. The factors
  /// that meet the slot's reads also take `read_scale`.
  __device__ __forceinline__ void store_products(float beta_of_lane, float read_scale) {
    float row_factor[2], column_factor[2][2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float write_factor = key_factor_[half] * __shfl_sync(kAllLanes, beta_of_lane, row_ + 8 * half);
      if (lane_ % 4 == 0) {
        const int position = fragment_order(row_ + 8 * half);
        slot_.query_factor[position] = query_factor_[half] * read_scale;
        slot_.key_factor[position] = key_factor_[half] * (kPass == Pass::reverse ? 1 : read_scale);
        slot_.write_factor[position] = write_factor * (kPass == Pass::reverse ? read_scale : 1);
      }
      row_factor[half] = kPass == Pass::reverse ? write_factor : key_factor_[half];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        column_factor[half][i] =
            __shfl_sync(kAllLanes, kPass == Pass::reverse ? key_factor_[half] : write_factor, 4 * (lane_ % 4 * 2 + i));
      }
    }
#pragma unroll
    for (int block = 0; block < 3; ++block) {
      const int row_half = block > 0, column_half = block > 1;
      float keys[2], scores[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        keys[i] = below_diagonal(block, i) * (row_factor[row_half] * column_factor[column_half][i]);
        scores[i] = block != 1 && lane_ % 4 * 2 + i == row_ ? own_score_[row_half] : below_diagonal(block, 2 + i);
        scores[i] *= query_factor_[row_half];
      }
      reinterpret_cast<float2*>(key_products_[8 * block])[lane_] = {keys[0], keys[1]};
      if constexpr (kHasQueries) {
        reinterpret_cast<uint32_t*>(&slot_.scores.rows[8 * block])[lane_] = pack<T>(scores[0], scores[1]);
      }
    }
  }

  /// Forward substitution in float32, a column to a lane. Unlike a series in powers of A, it stays exact when keys
  /// repeat. Both halves of the warp compute the same; the upper one stores what rounding lost.
  __device__ __forceinline__ void invert() {
    const int column = lane_ % kChunk;
    float x[kChunk];
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      x[i] = i == column ? 1 : 0;
#pragma unroll
      for (int j = 0; j < i; j += 4) {
        const float4 four = *reinterpret_cast<const float4*>(&key_products_[i + j / 8 * 8][j % 8]);
        const float factors[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int m = j; m < min(i, j + 4); ++m) x[i] -= factors[m - j] * x[m];
      }
    }
#pragma unroll
    for (int i = 0; i < kChunk; ++i) x[i] = i > column ? x[i] : 0;
    uint32_t pairs[kChunk / 2];
    pack<T>(x, pairs);
    if (lane_ >= kChunk) {
      if constexpr (kPass == Pass::forward) return;
      pack_remainder<T>(x, pairs, pairs);
    }
    Triangle& inverse = slot_.inverse[lane_ / kChunk];
    if (column < 8) inverse.rows[column] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    inverse.rows[8 + column] = {pairs[4], pairs[5], pairs[6], pairs[7]};
  }

  const Operands& operands_;
  const LoadedChunk<Variant>& chunk_;
  float (*key_products_)[8];
  Slot<Variant>& slot_;
  const int tokens_;
  const int lane_ = unhoistable_lane_index();
  const int row_ = lane_ / 4;

  float key_factor_[2], query_factor_[2], own_score_[2];
  Shifts shifts_;
  TokenProducts products_;
};

}  // namespace tercet::kda::cuda
