#pragma once

#include "cuda/activations.cuh"
#include "cuda/checkpoint.cuh"
#include "cuda/gradient_totals.cuh"
#include "cuda/ptx/warp.cuh"
#include "cuda/segment.cuh"

// The gradients of one chunk's inputs, given the state before it and the state's gradient after it. Chunks are now
// independent: a block takes one chunk of one key head, and goes through that head's value heads in order.
//
// Sums over values run on tensor cores. The rest is float32, with a thread to a key channel and its 16 tokens in
// registers. W is the residuals, and Y the gradient of v short of its factor beta; see docs/kda-kernels.md.

namespace tercet::kda::cuda {

template <class Variant>
struct GradientStorage {
  using T = typename Variant::Element;
  static constexpr int kKeySize = Variant::kKeySize;
  // The paddings keep tensor-core loads and stores free of bank conflicts.
  using ValueRows = T[kChunk][Variant::Chip::kMaxValueSize + 8];
  using ChannelRows = float[kChunk][kKeySize + 4];

  alignas(16) T q[kChunk][kKeySize];
  alignas(16) T k[kChunk][kKeySize];
  alignas(16) float g[kChunk * kKeySize];  ///< or half as much of a 16-bit g
  alignas(16) ValueRows d_o, y, w;
  ChannelRows d_o_by_state, y_by_state, w_by_state_gradient;
  float d_decay[kKeySize];
  alignas(16) float2 d_pairs[kChunk][kChunk];  ///< [j][i]: the gradients of q_i . k_j and of k_i . k_j
  alignas(16) float beta[kChunk];
  float raw_beta[kChunk];
  float warp_sums[2][kKeySize / kWarpSize][kWarpSize];
  float2 group_sums[kChunk][kKeySize];  ///< dq and dk so far; allocated only if value heads share a key head
};

template <class Variant>
class ChunkGradients {
  using T = typename Variant::Element;
  using Storage = GradientStorage<Variant>;
  static constexpr int kKeySize = Variant::kKeySize;

 public:
  __device__ ChunkGradients(const GradientParams& params, Storage& storage, const Segment& segment, int chunk)
      : params_(params),
        operands_(params.operands),
        storage_(storage),
        batch_(segment.batch),
        first_token_(segment.first_token(chunk)),
        tokens_(segment.tokens_in(chunk)),
        chunk_slot_(segment.first_chunk_slot + chunk) {}

  /// Takes the `member`-th value head of a key head. They must come in order, with a barrier between two.
  __device__ __forceinline__ void run(int key_head, int member) {
    const int head = key_head * operands_.values_per_key_head + member;
    if (member == 0) {
      start_copy(operands_.q, key_head, storage_.q, sizeof(storage_.q[0]), sizeof(storage_.q[0]));
      start_copy(operands_.k, key_head, storage_.k, sizeof(storage_.k[0]), sizeof(storage_.k[0]));
    }
    StateTiles tiles;
    start_loads(head, tiles);
    const HeadGate gate(operands_, head);
    const float gate_offset = gate.offset(operands_, int64_t{head} * kKeySize + channel_);
    finish_loads(head);

    measure_norms();
    multiply_token_pairs(head);
    store_value_gradients(head);
    multiply_by_states(head, tiles);
    __syncthreads();

    propagate_through_decays(head, gate, gate_offset);
    if (member > 0) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        d_q_[i] += storage_.group_sums[i][channel_].x, d_k_[i] += storage_.group_sums[i][channel_].y;
      }
    }
    if (member + 1 < operands_.values_per_key_head) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) storage_.group_sums[i][channel_] = {d_q_[i], d_k_[i]};
    } else {
      store_query_and_key_gradients(key_head);
    }
  }

 private:
  using Tokens = float[kChunk];
  static constexpr int kTilesInFlight = kMinValueSize / 16;
  using StateTiles = uint4[kTilesInFlight][2];  ///< of the state and of its gradient
  static constexpr int kThreads = kKeySize;

  /// Rows past the chunk's end become zeros.
  __device__ __forceinline__ void start_copy(const TokenTensor& tensor, int head, void* rows, int row_bytes,
                                             int pitch) const {
    const int element_bytes = size_of(tensor.dtype);
    const char* const first =
        static_cast<const char*>(tensor.data) + offset_of(tensor, batch_, first_token_, head) * element_bytes;
    constexpr int kThreadsPerRow = kThreads / kChunk;
    const int token = channel_ / kThreadsPerRow;
    const char* const source = first + min(token, tokens_ - 1) * tensor.token_stride * element_bytes;
    for (int byte = channel_ % kThreadsPerRow * 16; byte < row_bytes; byte += 16 * kThreadsPerRow) {
      start_copy_or_zero(source + byte, static_cast<char*>(rows) + token * pitch + byte, token < tokens_);
    }
  }

  __device__ __forceinline__ const uint4* checkpoint(const void* checkpoints, int head) const {
    return checkpoint_of<kKeySize>(static_cast<const uint4*>(checkpoints), operands_, chunk_slot_, head);
  }

  __device__ __forceinline__ void load_state_tiles(int head, int value_step, int key_step, uint4 (&pair)[2]) const {
    const int piece = checkpoint_tile<kKeySize>(value_step, key_step) + lane_;
    pair[0] = __ldcs(checkpoint(params_.states, head) + piece);
    pair[1] = __ldcs(checkpoint(params_.state_gradients, head) + piece);
  }

  /// Asks for everything at once: this warp's first tiles of the states come to registers, and the rest to L2.
  __device__ __forceinline__ void start_loads(int head, StateTiles& tiles) const {
    const int gate_bytes = kKeySize * size_of(operands_.g.dtype), value_bytes = operands_.value_size * sizeof(T);
    start_copy(operands_.g, head, storage_.g, gate_bytes, gate_bytes);
    start_copy(params_.d_o, head, storage_.d_o, value_bytes, sizeof(storage_.d_o[0]));
    start_copy(params_.d_v, head, storage_.y, value_bytes, sizeof(storage_.y[0]));
    start_copy(params_.residuals, head, storage_.w, value_bytes, sizeof(storage_.w[0]));
    if (channel_ < 2) {
      Variant::Chip::prefetch(checkpoint(channel_ == 0 ? params_.states : params_.state_gradients, head),
                              kKeySize * value_bytes);
    }
#pragma unroll
    for (int i = 0; i < kTilesInFlight; ++i) load_state_tiles(head, i, 2 * warp_, tiles[i]);
  }

  __device__ __forceinline__ void finish_loads(int head) {
    if (channel_ < kChunk) {
      const int64_t at = offset_of(operands_.beta, batch_, first_token_ + channel_, head);
      const float raw = channel_ < tokens_ ? load_float(operands_.beta.data, operands_.beta.dtype, at) : 0;
      storage_.raw_beta[channel_] = raw;
      storage_.beta[channel_] = activate_beta(operands_.beta_form, raw);
    }
    finish_copies();
    __syncthreads();
  }

  /// Sums 16 numbers for q and then 16 for k over all channels. Lane i gets the i-th sum.
  __device__ __forceinline__ float sum_over_channels(const float (&values)[kWarpSize], int scratch) {
    storage_.warp_sums[scratch][warp_][lane_] = scatter_sums<1>(values);
    __syncthreads();
    float sum = 0;
#pragma unroll
    for (const auto& of_warp : storage_.warp_sums[scratch]) sum += of_warp[lane_];
    return sum;
  }

  static __device__ __forceinline__ float widen(const T& element) { return unpack<T>(element.bits).x; }

  __device__ __forceinline__ void measure_norms() {
    if (!operands_.normalize_qk) return;
    float squares[2 * kChunk];
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const float q = widen(storage_.q[i][channel_]), k = widen(storage_.k[i][channel_]);
      squares[i] = q * q, squares[kChunk + i] = k * k;
    }
    norm_factor_of_lane_ = norm_factor(operands_, sum_over_channels(squares, 0));
  }

  __device__ __forceinline__ void load_normalized(Tokens& q, Tokens& k) const {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      q[i] = widen(storage_.q[i][channel_]) * __shfl_sync(kAllLanes, norm_factor_of_lane_, i);
      k[i] = widen(storage_.k[i][channel_]) * __shfl_sync(kAllLanes, norm_factor_of_lane_, kChunk + i);
    }
  }

  __device__ __forceinline__ void load_tile(const typename Storage::ValueRows& rows, int step, PackedTile& tile) const {
    load_blocks(&rows[lane_ % 16][16 * step + lane_ / 16 * 8], tile);
  }

  /// sums += a rows^T, over 16 values.
  __device__ __forceinline__ void multiply(FloatTile& sums, const PackedTile& a,
                                           const typename Storage::ValueRows& rows, int step) const {
    PackedTile b;
    load_blocks(&rows[lane_ % 8 + lane_ / 16 * 8][16 * step + lane_ / 8 % 2 * 8], b);
    mma<T>(sums, a, b[0], b[1]);
    mma<T>(sums + 4, a, b[2], b[3]);
  }

  __device__ __forceinline__ int row_in_tile(int i) const { return lane_ / 4 + i % 4 / 2 * 8; }
  __device__ __forceinline__ int column_in_tile(int i) const { return lane_ % 4 * 2 + i % 2 + i / 4 * 8; }

  /// Warp 0 takes dO W^T, and warp 1 Y W^T, whose diagonal is the gradient of beta.
  __device__ __forceinline__ void multiply_token_pairs(int head) {
    if (warp_ >= 2) return;
    FloatTile sums{};
    for (int step = 0; step < operands_.value_size / 16; ++step) {
      PackedTile a;
      load_tile(warp_ == 0 ? storage_.d_o : storage_.y, step, a);
      multiply(sums, a, storage_.w, step);
    }
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const int i = row_in_tile(e), j = column_in_tile(e);
      float2& pair = storage_.d_pairs[j][i];
      (warp_ == 0 ? pair.x : pair.y) = sums[e] * storage_.beta[j] * (warp_ == 0 ? operands_.scale : -storage_.beta[i]);
    }
    const float d_beta[2] = {row_diagonal(sums), row_diagonal(sums + 6)};
    const int token = lane_ / 4 + lane_ % 2 * 8;
    if (warp_ == 1 && lane_ % 4 < 2 && token < tokens_) {
      store_float(params_.d_beta.data, params_.d_beta.dtype,
                  offset_of(params_.d_beta, batch_, first_token_ + token, head),
                  (token < 8 ? d_beta[0] : d_beta[1]) * beta_derivative(operands_.beta_form, storage_.raw_beta[token]));
    }
  }

  __device__ __forceinline__ void store_value_gradients(int head) const {
    constexpr int kThreadsPerRow = kThreads / kChunk;
    const int token = channel_ / kThreadsPerRow;
    if (token >= tokens_) return;
    T* const row = row_of<T>(params_.d_v, batch_, first_token_ + token, head);
    for (int value = channel_ % kThreadsPerRow * 8; value < operands_.value_size; value += 8 * kThreadsPerRow) {
      const uint4 y = *reinterpret_cast<const uint4*>(&storage_.y[token][value]);
      PackedTile packed{y.x, y.y, y.z, y.w};
      float elements[8];
      unpack<T>(packed, elements);
#pragma unroll
      for (float& element : elements) element *= storage_.beta[token];
      pack<T>(elements, packed);
      *reinterpret_cast<uint4*>(row + value) = {packed[0], packed[1], packed[2], packed[3]};
    }
  }

  static __device__ __forceinline__ void transpose(uint4 tile, PackedTile& transposed) {
    transposed[0] = transpose_block(tile.x), transposed[1] = transpose_block(tile.z);
    transposed[2] = transpose_block(tile.y), transposed[3] = transpose_block(tile.w);
  }

  /// S dO^T, S Y^T, dS W^T and the diagonal of S dS^T, for this warp's 32 channels.
  __device__ __forceinline__ void multiply_by_states(int head, StateTiles& tiles) {
    const int value_steps = operands_.value_size / 16, end_key_step = 2 * warp_ + 2;
#pragma unroll 1
    for (int key_step = 2 * warp_; key_step < end_key_step; ++key_step) {
      FloatTile by_d_o{}, by_y{}, by_w{}, by_gradient{};
#pragma unroll 1
      for (int first_step = 0; first_step < value_steps; first_step += kTilesInFlight) {
        const bool wraps = first_step + kTilesInFlight == value_steps;
        const int next_step = wraps ? 0 : first_step + kTilesInFlight, next_key_step = key_step + wraps;
#pragma unroll
        for (int i = 0; i < kTilesInFlight; ++i) {
          PackedTile state, gradient;
          transpose(tiles[i][0], state);
          transpose(tiles[i][1], gradient);
          if (next_key_step < end_key_step) load_state_tiles(head, next_step + i, next_key_step, tiles[i]);
          multiply(by_d_o, state, storage_.d_o, first_step + i);
          multiply(by_y, state, storage_.y, first_step + i);
          multiply(by_w, gradient, storage_.w, first_step + i);
          mma<T>(by_gradient, state, gradient[0], gradient[2]);
          mma<T>(by_gradient + 4, state, gradient[1], gradient[3]);
        }
      }
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const int channel = 16 * key_step + row_in_tile(e), token = column_in_tile(e);
        storage_.d_o_by_state[token][channel] = by_d_o[e] * operands_.scale;
        storage_.y_by_state[token][channel] = by_y[e] * -storage_.beta[token];
        storage_.w_by_state_gradient[token][channel] = by_w[e] * storage_.beta[token];
        if (row_in_tile(e) == token) storage_.d_decay[channel] = by_gradient[e];
      }
    }
  }

  /// Calls visit(i, x) with each token's gate argument. The gate's form is a constant in each copy of the loop.
  template <class Visit>
  __device__ __forceinline__ void visit_gates(HeadGate gate, float offset, Visit visit) const {
    Tokens x;
    if (operands_.g.dtype == DType::float32) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) x[i] = storage_.g[i * kKeySize + channel_];
    } else {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) x[i] = widen(reinterpret_cast<const T*>(storage_.g)[i * kKeySize + channel_]);
    }
    const auto visit_all = [&](Gate form) {
      gate.form = form;
#pragma unroll
      for (int i = 0; i < kChunk; ++i) visit(gate, i, x[i] * gate.slope + offset);
    };
    if (gate.form == Gate::bounded) {
      visit_all(Gate::bounded);
    } else if (gate.form == Gate::softplus) {
      visit_all(Gate::softplus);
    } else {
      visit_all(Gate::precomputed);
    }
  }

  /// Follows each key, and the incoming state, forward to the tokens that read it and on to the outgoing state.
  ///
  /// A token's gate gets the terms that pass through it, and no others. The usual cumulative sum of q dq - k dk adds
  /// the others and takes them away again, which leaves only rounding error where a gate is strong.
  __device__ __forceinline__ void propagate_through_decays(int head, const HeadGate& gate, float offset) {
    Tokens q, k, decay, d_log_decay{};
    load_normalized(q, k);
    visit_gates(gate, offset, [&](const HeadGate& g, int i, float x) { decay[i] = i < tokens_ ? g.decay(x) : 1; });

#pragma unroll
    for (int j = -1; j < kChunk; ++j) {
      const bool from_state = j < 0;
      Tokens decayed;
      float carried = from_state ? 1 : k[max(j, 0)];
#pragma unroll
      for (int i = j + 1; i < kChunk; ++i) decayed[i] = carried *= decay[i];

      float d_carried = from_state ? storage_.d_decay[channel_] : storage_.w_by_state_gradient[max(j, 0)][channel_];
#pragma unroll
      for (int i = kChunk - 1; i > j; --i) {
        const float2 d_pair = from_state ? float2{storage_.d_o_by_state[i][channel_], storage_.y_by_state[i][channel_]}
                                         : storage_.d_pairs[max(j, 0)][i];
        d_q_[i] += d_pair.x * decayed[i];
        d_k_[i] += d_pair.y * decayed[i];
        d_carried = fmaf(d_pair.x, q[i], fmaf(d_pair.y, k[i], d_carried));
        d_log_decay[i] += d_carried * decayed[i];
        d_carried *= decay[i];
      }
      if (!from_state) {
        const int own = max(j, 0);
        const float d_own_score = storage_.d_pairs[own][own].x;
        d_q_[own] += d_own_score * k[own];
        d_k_[own] += d_own_score * q[own] + d_carried;
      }
    }

    float d_dt_bias = 0, d_a_log = 0;
    visit_gates(gate, offset, [&](const HeadGate& g, int i, float x) {
      const float2 derivatives = g.derivatives(x);
      const float gradient = i < tokens_ ? d_log_decay[i] : 0;
      d_a_log += gradient * derivatives.y;
      d_dt_bias += d_log_decay[i] = gradient * derivatives.x;
    });
    if (params_.d_g.dtype == DType::float32) {
      store_channel<float>(params_.d_g, head, d_log_decay);
    } else {
      store_channel<uint16_t>(params_.d_g, head, d_log_decay);
    }
    store_gate_partials<kKeySize>(params_, chunk_slot_, head, d_dt_bias, d_a_log);
  }

  template <class Stored>
  __device__ __forceinline__ void store_channel(const TokenTensor& tensor, int head, const Tokens& values) const {
    Stored* at = row_of<Stored>(tensor, batch_, first_token_, head) + channel_;
#pragma unroll
    for (int i = 0; i < kChunk; ++i, at += tensor.token_stride) {
      if (i >= tokens_) continue;
      if constexpr (std::is_same_v<Stored, float>) {
        *at = values[i];
      } else {
        *at = pack<T>(values[i], 0);
      }
    }
  }

  __device__ __forceinline__ void store_query_and_key_gradients(int key_head) {
    if (operands_.normalize_qk) {
      Tokens q, k;
      load_normalized(q, k);
      float products[2 * kChunk];
#pragma unroll
      for (int i = 0; i < kChunk; ++i) products[i] = q[i] * d_q_[i], products[kChunk + i] = k[i] * d_k_[i];
      const float along_of_lane = sum_over_channels(products, 1);
      const auto project = [&](float gradient, float unit, int lane) {
        return (gradient - unit * __shfl_sync(kAllLanes, along_of_lane, lane)) *
               __shfl_sync(kAllLanes, norm_factor_of_lane_, lane);
      };
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        d_q_[i] = project(d_q_[i], q[i], i);
        d_k_[i] = project(d_k_[i], k[i], kChunk + i);
      }
    }
    store_channel<uint16_t>(params_.d_q, key_head, d_q_);
    store_channel<uint16_t>(params_.d_k, key_head, d_k_);
  }

  const GradientParams& params_;
  const Operands& operands_;
  Storage& storage_;
  const int batch_, first_token_, tokens_, chunk_slot_;
  const int lane_ = unhoistable_lane_index();
  const int warp_ = warp_index();
  const int channel_ = warp_ * kWarpSize + lane_;

  float norm_factor_of_lane_ = 1;  ///< of q's token `lane`, or k's token `lane` - 16
  Tokens d_q_{}, d_k_{};
};

template <class Variant>
__global__ void __launch_bounds__(Variant::kKeySize, 384 / Variant::kKeySize)
    chunk_gradients_kernel(const __grid_constant__ GradientParams params) {
  constexpr int kKeySize = Variant::kKeySize;
  extern __shared__ uint4 gradient_memory[];
  const Operands& operands = params.operands;
  const int key_heads = operands.value_heads / operands.values_per_key_head;
  const int key_head = blockIdx.x % key_heads, chunk_slot = blockIdx.x / key_heads;
  const Segment segment = segment_of_chunk_slot(operands, chunk_slot);
  const int chunk = chunk_slot - segment.first_chunk_slot;
  auto& storage = *reinterpret_cast<GradientStorage<Variant>*>(gradient_memory);
#pragma unroll 1
  for (int member = 0; member < operands.values_per_key_head; ++member) {
    if (chunk < 0 || chunk >= segment.chunks()) {
      store_gate_partials<kKeySize>(params, chunk_slot, key_head * operands.values_per_key_head + member, 0, 0);
      continue;
    }
    if (member > 0) __syncthreads();
    ChunkGradients<Variant>(params, storage, segment, chunk).run(key_head, member);
  }
}

template <class Variant>
int gradient_shared_bytes(bool grouped_heads) {
  using Storage = GradientStorage<Variant>;
  return sizeof(Storage) - (grouped_heads ? 0 : sizeof(Storage::group_sums));
}

template <class Variant>
cudaError_t launch_chunk_gradients(const GradientParams& params, int most_shared_bytes, cudaStream_t stream) {
  const Operands& operands = params.operands;
  const auto kernel = chunk_gradients_kernel<Variant>;
  const int bytes = gradient_shared_bytes<Variant>(operands.values_per_key_head > 1);
  const cudaError_t status = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                                  min(gradient_shared_bytes<Variant>(true), most_shared_bytes));
  if (status != cudaSuccess) return status;
  const int blocks = params.chunk_slots * (operands.value_heads / operands.values_per_key_head);
  if (blocks > 0) kernel<<<blocks, Variant::kKeySize, bytes, stream>>>(params);
  if (params.gate_partials != nullptr || operands.cu_seqlens.data != nullptr) {
    gradient_totals_kernel<Variant><<<operands.value_heads, kTotalsThreads, 0, stream>>>(params);
  }
  return cudaGetLastError();
}

}  // namespace tercet::kda::cuda
