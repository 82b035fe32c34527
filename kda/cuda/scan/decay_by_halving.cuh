#pragma once

#include "cuda/activations.cuh"
#include "cuda/ptx/warp.cuh"
#include "cuda/scan/ring.cuh"

// Folds a chunk's decays into its queries and keys, for any gate.
//
// The product of tokens i > j needs the decay between them, channel by channel. Splitting it at a token between the two
// turns it into a factor on each side, both at most 1. Halving the chunk four times gives every pair such a token, so
// all products run on tensor cores, whatever the gate, and nothing can overflow.
//
// A lane holds the tokens `row` and `row` + 8 (its two "halves"), and four of each step's 16 channels.

namespace tercet::kda::cuda {

/// The powers of two that bring a lane's two float16 keys and queries to about unit length.
struct Shifts {
  float key[2], query[2];
};

template <class Variant, Pass kPass>
class DecayByHalving {
  using T = typename Variant::Element;
  static constexpr int kSteps = Variant::kKeySize / 16;
  static constexpr bool kHasQueries = kPass != Pass::checkpoint;
  using Halves = float[2][4];

 public:
  __device__ DecayByHalving(const LoadedChunk<Variant>& chunk, const Shifts& shifts)
      : gate_(chunk.gate), gate_offset_(chunk.gate_offset), slot_(chunk.slot), tokens_(chunk.tokens), shifts_(shifts) {}

  __device__ __forceinline__ void run(DType gate_type, TokenProducts& products) {
    if (gate_type == DType::float32) {
      apply_gate<float>();
    } else {
      apply_gate<T>();
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      products[0][i] = from_its_level(0, i);
      products[1][i] = across_halves_[i];
      products[2][i] = from_its_level(1, i);
    }
  }

 private:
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
        slot_.first_decay[first_channel + i] = decays[0][i];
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
        if constexpr (kIsHalf<T>) write_k[half][i] *= shifts_.key[half], read_q[half][i] *= shifts_.query[half];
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

  /// Element `i` of a diagonal block's sums, from the level at which its two tokens met.
  __device__ __forceinline__ float from_its_level(int half, int i) const {
    const int differing = row_ ^ (lane_ % 4 * 2 + i % 2);
    return differing >= 4   ? within_halves_[2][half][i]
           : differing >= 2 ? within_halves_[1][half][i]
                            : within_halves_[0][half][i];
  }

  const HeadGate& gate_;
  const float* gate_offset_;
  Slot<Variant>& slot_;
  const int tokens_;
  const Shifts& shifts_;
  const int lane_ = unhoistable_lane_index();
  const int row_ = lane_ / 4;

  Halves within_halves_[3]{};
  float across_halves_[4]{};
};

}  // namespace tercet::kda::cuda
