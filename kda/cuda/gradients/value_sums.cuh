#pragma once

#include "cuda/checkpoint.cuh"
#include "cuda/gradients/span.cuh"

// Every sum over a head's values, on tensor cores. A warp takes 16 keys of the two checkpoints.

namespace tercet::kda::cuda {

/// For a warp's 16 keys and each run: a lane's two keys by two tokens, as a product's result is laid out.
template <int kRuns>
using RunTiles = float[kRuns][4];

/// The gradients that come through the state, for a warp's 16 keys.
template <int kRuns>
struct StateTerms {
  RunTiles<kRuns> read_by_q;  ///< S dO, the gradient of q as it reads the state
  RunTiles<kRuns> read_by_k;  ///< -S Y, that of k as it reads
  RunTiles<kRuns> written;    ///< dS W, that of k as it arrives in the state
  float passing[2];           ///< of each key, summed over the four lanes that hold it: the diagonal of S dS^T
};

template <class Variant>
class ValueSums {
  using T = typename Variant::Element;
  using Storage = SpanStorage<Variant>;
  using ValueRow = typename Storage::ValueRow;
  static constexpr int kKeySize = Variant::kKeySize;
  static constexpr int kRuns = Storage::kRuns;
  static constexpr int kWarps = Storage::kThreads / kWarpSize;
  static constexpr int kTilesInFlight = kMinValueSize / 16;
  static constexpr int kPiecesInFlight = kMinValueSize * kKeySize / 8;

 public:
  __device__ ValueSums(const GradientParams& params, Storage& storage, const Span& span)
      : params_(params), operands_(params.operands), storage_(storage), span_(span) {}

  /// The first tiles of the states come to registers, and the rest to L2.
  __device__ __forceinline__ void start_loads() {
#pragma unroll
    for (int i = 0; i < kTilesInFlight; ++i) load_tiles(i);
    const int rest_bytes = (operands_.value_size - kMinValueSize) * kKeySize * sizeof(T);
    if (threadIdx.x == 0 && rest_bytes > 0) {
      Variant::Chip::prefetch(states_ + kPiecesInFlight, rest_bytes);
      Variant::Chip::prefetch(gradients_ + kPiecesInFlight, rest_bytes);
    }
    const uint4* const remainders = checkpoint<kChunk>(params_.remainders);
#pragma unroll 1
    for (int step = warp_; step < value_steps(); step += kWarps) {
      const uint4 tile = __ldcs(remainders + step * kWarpSize + lane_);
      store_blocks<true>(column_tile(storage_.values.w_remainder, step, lane_), {tile.x, tile.y, tile.z, tile.w});
    }
  }

  __device__ __forceinline__ void multiply_by_states(StateTerms<kRuns>& terms) {
    const auto& values = storage_.values;
    FloatTile square{};
#pragma unroll 1
    for (int first = 0; first < value_steps(); first += kTilesInFlight) {
      states_ += kPiecesInFlight, gradients_ += kPiecesInFlight;
#pragma unroll
      for (int i = 0; i < kTilesInFlight; ++i) {
        const int step = first + i;
        PackedTile state, gradient;
        transpose(tiles_[i][0], state);
        transpose(tiles_[i][1], gradient);
        if (first + kTilesInFlight < value_steps()) load_tiles(i);
#pragma unroll
        for (int run = 0; run < kRuns; run += 2) {
          multiply(terms.read_by_q[run], terms.read_by_q[run + 1], state, values.d_o + run * kRun, step);
          multiply(terms.read_by_k[run], terms.read_by_k[run + 1], state, values.y + run * kRun, step);
          multiply(terms.written[run], terms.written[run + 1], gradient, values.w + run * kRun, step);
        }
        mma<T>(square, state, gradient[0], gradient[2]);
        mma<T>(square + 4, state, gradient[1], gradient[3]);
      }
    }

    const int row = lane_ / 4, column = lane_ % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      terms.passing[half] = row == column ? square[6 * half] : row == column + 1 ? square[6 * half + 1] : 0;
    }
#pragma unroll
    for (int i = 0; i < 4 * kRuns; ++i) {
      const int token = i / 4 * kRun + column + i % 2;
      terms.read_by_q[i / 4][i % 4] *= storage_.query_factor[token];
      terms.read_by_k[i / 4][i % 4] *= -storage_.key_factor[token];
      terms.written[i / 4][i % 4] *= storage_.key_factor[token];
    }
  }

  /// W dO^T and W Y^T, a tile to a warp. The diagonal of the second is the gradient of beta.
  __device__ __forceinline__ void multiply_token_pairs() const {
#pragma unroll 1
    for (int job = warp_; job < 2 * Storage::kPairTiles; job += kWarps) {
      const int tile = job / 2, earlier = tile / 2 * kChunk, later = (tile + 1) / 2 * kChunk;
      const bool of_keys = job % 2 == 1;
      const auto& values = storage_.values;
      const ValueRow* const readers = (of_keys ? values.y : values.d_o) + later;
      FloatTile sums{}, corrections{};
#pragma unroll 4
      for (int step = 0; step < value_steps(); ++step) {
        multiply_rows(sums, values.w + earlier, readers, step);
        // Where keys repeat, the residuals cancel. This one's reach the whole span.
        if (earlier == 0) multiply_rows(corrections, values.w_remainder, readers, step);
      }
      const float* const reader_factors = (of_keys ? storage_.key_factor : storage_.query_factor) + later;
      const float sign = of_keys ? -1 : 1;
      float* const pairs = &storage_.pair_tiles[tile][0][0].x + job % 2;
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        sums[e] += corrections[e];
        const int j = lane_ / 4 + e % 4 / 2 * 8, i = lane_ % 4 * 2 + e % 2 + e / 4 * 8;
        const float gradient = sums[e] * (sign * storage_.key_factor[earlier + j]) * reader_factors[i];
        const bool within_run = earlier == later && e % 4 / 2 == e / 4;
        pairs[2 * (j * Storage::kPairPitch + i)] = within_run ? gradient : round_to_tf32(gradient);
      }
      if (of_keys && earlier == later) store_beta_gradients(sums, later);
    }
  }

 private:
  __device__ __forceinline__ int value_steps() const { return operands_.value_size / 16; }

  template <int kColumns>
  __device__ __forceinline__ const uint4* checkpoint(const void* checkpoints) const {
    return checkpoint_of<kColumns>(static_cast<const uint4*>(checkpoints), operands_, span_.slot, span_.head);
  }

  /// A step of 16 values is one piece for each thread of the block.
  __device__ __forceinline__ void load_tiles(int i) {
    tiles_[i][0] = __ldcs(states_ + checkpoint_tile<kKeySize>(i, 0));
    tiles_[i][1] = __ldcs(gradients_ + checkpoint_tile<kKeySize>(i, 0));
  }

  static __device__ __forceinline__ void transpose(uint4 tile, PackedTile& transposed) {
    transposed[0] = transpose_block(tile.x), transposed[1] = transpose_block(tile.z);
    transposed[2] = transpose_block(tile.y), transposed[3] = transpose_block(tile.w);
  }

  /// Adds a rows^T over 16 values: the first eight rows' to `left`, and the next eight's to `right`.
  __device__ __forceinline__ void multiply(float* left, float* right, const PackedTile& a, const ValueRow* rows,
                                           int step) const {
    PackedTile b;
    load_blocks(column_tile(rows, step, lane_), b);
    mma<T>(left, a, b[0], b[1]);
    mma<T>(right, a, b[2], b[3]);
  }

  __device__ __forceinline__ void multiply_rows(FloatTile& sums, const ValueRow* rows, const ValueRow* columns,
                                                int step) const {
    PackedTile a;
    load_blocks(&rows[lane_ % 16][16 * step + lane_ / 16 * 8], a);
    multiply(sums, sums + 4, a, columns, step);
  }

  __device__ __forceinline__ void store_beta_gradients(const FloatTile& sums, int first_row) const {
    const float diagonal[2] = {row_diagonal(sums), row_diagonal(sums + 6)};
    const int row = first_row + lane_ / 4 + lane_ % 2 * 8;
    if (lane_ % 4 >= 2 || row >= span_.tokens) return;
    const TokenTensor& d_beta = params_.d_beta;
    store_float(d_beta.data, d_beta.dtype, offset_of(d_beta, span_.batch, span_.first_token + row, span_.head),
                (lane_ % 2 == 0 ? diagonal[0] : diagonal[1]) * storage_.beta_slope[row]);
  }

  const GradientParams& params_;
  const Operands& operands_;
  Storage& storage_;
  const Span& span_;
  const int lane_ = unhoistable_lane_index();
  const int warp_ = warp_index();
  const uint4* states_ = checkpoint<kKeySize>(params_.states) + threadIdx.x;
  const uint4* gradients_ = checkpoint<kKeySize>(params_.state_gradients) + threadIdx.x;
  uint4 tiles_[kTilesInFlight][2];  ///< of the state and of its gradient
};

}  // namespace tercet::kda::cuda
