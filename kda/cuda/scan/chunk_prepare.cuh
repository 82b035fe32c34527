#pragma once

#include "cuda/activations.cuh"
#include "cuda/ptx/warp.cuh"
#include "cuda/scan/ring.cuh"
#include "cuda/segment.cuh"

// Everything about a chunk that does not depend on the state, by one warp, in place.
//
// The product of tokens i > j needs the decay between them, channel by channel. Splitting it at a token between the two
// turns it into a factor on each side, both at most 1. Halving the chunk four times gives every pair such a token, so
// all products run on tensor cores, whatever the gate, and nothing can overflow.
//
// A lane holds the tokens `row` and `row` + 8 (its two "halves"), and four of each step's 16 channels.

namespace tercet::kda::cuda {

template <class T, int kKeySize, Pass kPass>
class ChunkPreparer {
 public:
  __device__ ChunkPreparer(const Operands& operands, const HeadGate& gate, ScanStorage<kKeySize>& storage,
                           const RingCursor<kKeySize>& ring, int warp, int tokens)
      : operands_(operands),
        gate_(gate),
        gate_offset_(storage.gate_offset),
        key_products_(storage.key_products[warp]),
        first_decay_(ring.first_decay()),
        slot_(ring.slot()),
        tokens_(tokens) {}

  /// `beta_bits` is the raw beta of token lane % 16.
  __device__ __forceinline__ void run(uint32_t beta_bits) {
    if (tokens_ < kChunk) clear_missing_tokens();
    measure_norms();
    if (operands_.g.dtype == DType::float32) {
      apply_gate<float>();
    } else {
      apply_gate<T>();
    }
    const float beta = activate_beta(operands_.beta_form, to_float(beta_bits, operands_.beta.dtype));
    store_products(lane_ % kChunk < tokens_ ? beta : 0);
    __syncwarp();
    invert();
  }

 private:
  static constexpr int kSteps = kKeySize / 16;
  static constexpr bool kHasQueries = kPass != Pass::checkpoint;
  using Halves = float[2][4];

  /// TMA brings whole chunks, so the last one holds another sequence's tokens, which may be anything.
  __device__ void clear_missing_tokens() {
    const int gate_blocks = kKeySize * size_of(operands_.g.dtype) / kBlockRowBytes;
    const auto clear = [&](Block& block) {
#pragma unroll 1
      for (int token = tokens_ + lane_ / 8; token < kChunk; token += 4) block.pieces[token][lane_ % 8] = uint4{};
    };
    for (auto& read : slot_.reads) clear(read.k), clear(read.q);
    for (Block& block : slot_.values) clear(block);
    for (int i = 0; i < gate_blocks; ++i) clear(slot_.gate_blocks()[i]);
    __syncwarp();
  }

  __device__ __forceinline__ uint4* step_row(Block& block, int step) const {
    return block.piece(lane_ % 16, step % 4 * 2 + lane_ / 16);
  }

  __device__ __forceinline__ void load_step(int step, PackedTile& k, PackedTile& q) const {
    load_blocks(step_row(slot_.reads[step / 4].k, step), k);
    if constexpr (kHasQueries) {
      load_blocks(step_row(slot_.reads[step / 4].q, step), q);
    } else {
      q[0] = q[1] = q[2] = q[3] = 0;
    }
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
        key_shift_[half] = take_power_of_two(key_factor_[half]);
        query_shift_[half] = take_power_of_two(query_factor_[half]);
        own_score_[half] *= key_shift_[half] * query_shift_[half];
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

  static __device__ __forceinline__ void to_halves(const PackedTile& tile, Halves& values) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = unpack<T>(tile[i]);
      values[i % 2][i / 2 * 2] = pair.x;
      values[i % 2][i / 2 * 2 + 1] = pair.y;
    }
  }

  __device__ __forceinline__ void store_step(Block& block, int step, const Halves& x) const {
    store_blocks(step_row(block, step), {pack<T>(x[0][0], x[0][1]), pack<T>(x[1][0], x[1][1]),
                                         pack<T>(x[0][2], x[0][3]), pack<T>(x[1][2], x[1][3])});
  }

  /// The base-2 log of each token's decay.
  template <class G, Gate kForm>
  __device__ __forceinline__ void compute_log_decays(int step, Halves& logs) const {
    Halves g;
    if constexpr (std::is_same_v<G, float>) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint4* piece =
            slot_.gate_blocks()[step / 2].piece(row_ + i % 2 * 8, step % 2 * 4 + i / 2 * 2 + lane_ % 4 / 2);
        const float2 pair = reinterpret_cast<const float2*>(piece)[lane_ % 2];
        g[i % 2][i / 2 * 2] = pair.x;
        g[i % 2][i / 2 * 2 + 1] = pair.y;
      }
    } else {
      PackedTile packed;
      load_blocks(step_row(slot_.writes[step / 4], step), packed);
      to_halves(packed, g);
    }
    float offsets[4];
    load_columns(gate_offset_ + 16 * step, offsets);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float x = kForm == Gate::precomputed ? g[half][i] : g[half][i] * gate_.slope + offsets[i];
        logs[half][i] = (row_ + 8 * half < tokens_ ? gate_.gain : 0) * HeadGate::shape(kForm, x);
      }
    }
  }

  /// Gives each token's decay, and stores the whole chunk's. That one comes from the sum of the logs, since a product
  /// of numbers near 1 would round a slow gate 16 times, and the state would gather those errors.
  __device__ __forceinline__ void exponentiate(int step, Halves& logs, Halves& decays) const {
    const int first_channel = 16 * step + lane_ % 4 * 4;
    float log_sums[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      decays[0][i] = fast_exp2(logs[0][i]), decays[1][i] = fast_exp2(logs[1][i]);
      if (kDefersFirstDecay<T, kPass> && row_ == 0) {
        first_decay_[first_channel + i] = decays[0][i];
        logs[0][i] = 0, decays[0][i] = 1;
      }
      log_sums[i] = logs[0][i] + logs[1][i];
    }
    float log_sum = scatter_sums<4>(log_sums);
    log_sum += __shfl_xor_sync(kAllLanes, log_sum, 16);
    if (row_ < 4) slot_.decay[first_channel + row_] = fast_exp2(log_sum);
  }

  /// Adds the products of 8 later keys and queries with 8 earlier keys: two floats of each.
  static __device__ __forceinline__ void multiply(float (&sums)[4], const float (&k)[4], const float (&q)[4],
                                                  const float (&earlier)[4]) {
    const auto query_pair = [&](int i) { return kHasQueries ? pack<T>(q[i], q[i + 1]) : 0; };
    mma<T>(sums, {pack<T>(k[0], k[1]), query_pair(0), pack<T>(k[2], k[3]), query_pair(2)},
           pack<T>(earlier[0], earlier[1]), pack<T>(earlier[2], earlier[3]));
  }

  /// At each level the chunk is cut into spans of 2^level tokens. `read_k` and `read_q` have decayed since their span's
  /// start, `write_k` to its end, and `span` is the decay over all of it. Neighbouring spans meet, then merge.
  __device__ __forceinline__ void decay_step(int step, Halves& logs) {
    PackedTile packed_k, packed_q;
    load_step(step, packed_k, packed_q);
    Halves span, read_k, read_q, write_k;
    exponentiate(step, logs, span);
    to_halves(packed_k, write_k);
    to_halves(packed_q, read_q);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (kIsHalf<T>) write_k[half][i] *= key_shift_[half], read_q[half][i] *= query_shift_[half];
        read_k[half][i] = write_k[half][i] * span[half][i];
        read_q[half][i] *= span[half][i];
      }
    }
#pragma unroll
    for (int level = 0; level < 3; ++level) {
      const bool later = (row_ >> level) % 2 == 1;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        multiply(within_halves_[level][half], read_k[half], read_q[half], write_k[half]);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float neighbour = __shfl_xor_sync(kAllLanes, span[half][i], 4 << level);
          span[half][i] *= neighbour;
          if (later) read_k[half][i] *= neighbour, read_q[half][i] *= neighbour;
          if (!later) write_k[half][i] *= neighbour;
        }
      }
    }
    multiply(across_halves_, read_k[1], read_q[1], write_k[0]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      read_k[1][i] *= span[0][i];
      read_q[1][i] *= span[0][i];
      write_k[0][i] *= span[1][i];
    }
    __syncwarp();  // the keys overwrite a gate that other lanes have read
    store_step(slot_.reads[step / 4].k, step, read_k);
    if constexpr (kHasQueries) store_step(slot_.reads[step / 4].q, step, read_q);
    store_step(slot_.writes[step / 4], step, write_k);
  }

  /// The next step's gate is computed beside this step's products, so that both pipes have work.
  template <class G, Gate kForm>
  __device__ __forceinline__ void decay_all_steps() {
    Halves logs;
    compute_log_decays<G, kForm>(0, logs);
#pragma unroll 1
    for (int step = 0; step < kSteps - 1; ++step) {
      Halves next;
      compute_log_decays<G, kForm>(step + 1, next);
      decay_step(step, logs);
#pragma unroll
      for (int i = 0; i < 8; ++i) logs[i / 4][i % 4] = next[i / 4][i % 4];
    }
    decay_step(kSteps - 1, logs);
  }

  template <class G>
  __device__ __forceinline__ void apply_gate() {
    if (gate_.form == Gate::bounded) {
      decay_all_steps<G, Gate::bounded>();
    } else if (gate_.form == Gate::softplus) {
      decay_all_steps<G, Gate::softplus>();
    } else {
      decay_all_steps<G, Gate::precomputed>();
    }
  }

  /// Element `i` of a diagonal block's sums, from the level at which its two tokens met. Selecting, unlike masking by
  /// multiplication, leaves no trace of a later token.
  __device__ __forceinline__ float below_diagonal(int half, int i) const {
    const int column = lane_ % 4 * 2 + i % 2;
    const int differing = row_ ^ column;
    const float product = differing >= 4   ? within_halves_[2][half][i]
                          : differing >= 2 ? within_halves_[1][half][i]
                                           : within_halves_[0][half][i];
    return column < row_ ? product : 0;
  }

  /// Stores the factors, the scores, and the matrix to invert: A diag(beta), or in reverse diag(beta) A.
  __device__ __forceinline__ void store_products(float beta_of_lane) {
    float row_factor[2], column_factor[2][2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float write_factor = key_factor_[half] * __shfl_sync(kAllLanes, beta_of_lane, row_ + 8 * half);
      if (lane_ % 4 == 0) {
        const int position = fragment_order(row_ + 8 * half);
        slot_.query_factor[position] = query_factor_[half];
        slot_.key_factor[position] = key_factor_[half];
        slot_.write_factor[position] = write_factor;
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
        keys[i] = block == 1 ? across_halves_[i] : below_diagonal(row_half, i);
        keys[i] *= row_factor[row_half] * column_factor[column_half][i];
        scores[i] = block == 1                  ? across_halves_[2 + i]
                    : lane_ % 4 * 2 + i == row_ ? own_score_[row_half]
                                                : below_diagonal(row_half, 2 + i);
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
  const HeadGate& gate_;
  const float* gate_offset_;
  float (*key_products_)[8];
  float* first_decay_;
  Slot<kKeySize>& slot_;
  const int tokens_;
  const int lane_ = unhoistable_lane_index();
  const int row_ = lane_ / 4;

  float key_factor_[2], query_factor_[2], own_score_[2];
  float key_shift_[2], query_shift_[2];
  Halves within_halves_[3]{};
  float across_halves_[4]{};
};

}  // namespace tercet::kda::cuda
