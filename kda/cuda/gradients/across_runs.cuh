#pragma once

#include "cuda/gradients/span.cuh"
#include "cuda/gradients/value_sums.cuh"

// Turns the terms that come through the span's two checkpoints into those that would come through a state at each end
// of each run. No such state is formed: a run adds 8 outer products to it, so its part is a product with the pairs.
//
// A warp keeps its 16 keys. Every decay spans tokens between a writer and a reader, so none exceeds 1.

namespace tercet::kda::cuda {

template <class Variant>
class AcrossRuns {
  using T = typename Variant::Element;
  using Storage = SpanStorage<Variant>;
  static constexpr int kRuns = Storage::kRuns;
  using Tile = float[4];

 public:
  __device__ AcrossRuns(const Operands& operands, Storage& storage, const Span& span, StateTerms<kRuns>& terms)
      : operands_(operands), storage_(storage), span_(span), terms_(terms) {}

  /// Decays q and k to the two ends of their run.
  __device__ __forceinline__ void decay_operands(const HeadGate& gate) {
#pragma unroll
    for (int chunk = 0; chunk < Storage::kChunks; ++chunk) {
      FloatTile q, k, decay;
      load_decays(gate, chunk, decay);
      load_tile(storage_.q, chunk, q);
      load_tile(storage_.k, chunk, k);
#pragma unroll
      for (int e = 0; e < 8; e += 2) {
        const int run = 2 * chunk + e / 4, at = e % 4;
        const float own = decay[e] * decay[e + 1];
        const float near = __shfl_xor_sync(kAllLanes, own, 1), far = __shfl_xor_sync(kAllLanes, own * near, 2);
        const bool follows_near = lane_ % 2 == 1, follows_far = lane_ % 4 >= 2;
        const float before = (follows_near ? near : 1) * (follows_far ? far : 1);
        const float after = (follows_near ? 1 : near) * (follows_far ? 1 : far);
        const float from_start[2] = {before * decay[e], before * own}, to_end[2] = {after * decay[e + 1], after};
        decay_[run][at / 2] = own * near * far;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          reading_q_[run][at + i] = round_to_tf32(q[e + i] * from_start[i]);
          reading_k_[run][at + i] = round_to_tf32(k[e + i] * from_start[i]);
          writing_k_[run][at + i] = round_to_tf32(k[e + i] * to_end[i]);
        }
      }
    }
  }

  /// Needs the pairs, and overwrites the values.
  __device__ __forceinline__ void store_terms() {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      // The reads of this run and the later ones are now of the state before this run.
      store_passing(run);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        terms_.passing[half] =
            terms_.passing[half] * decay_[run][half] + dot(writing_k_[run], terms_.written[run], half);
      }
#pragma unroll
      for (int later = kRuns - 1; later > run; --later) join(run, later);
      store_tile(terms_.read_by_q[run], storage_.channels.read_by_q, run);
      store_tile(terms_.read_by_k[run], storage_.channels.read_by_k, run);
      store_tile(terms_.written[run], storage_.channels.written, run);
    }
  }

 private:
  __device__ __forceinline__ int key(int half) const { return 16 * warp_ + lane_ / 4 + 8 * half; }
  __device__ __forceinline__ int token(int run, int i) const { return run * kRun + lane_ % 4 * 2 + i; }

  __device__ __forceinline__ void load_tile(const typename Storage::KeyRow* rows, int chunk, FloatTile& tile) const {
    PackedTile packed;
    load_blocks<true>(column_tile(rows + chunk * kChunk, warp_, lane_), packed);
    unpack<T>(packed, tile);
  }

  __device__ __forceinline__ void load_decays(const HeadGate& gate, int chunk, FloatTile& tile) const {
    if (operands_.g.dtype == DType::float32) {
#pragma unroll
      for (int e = 0; e < 8; ++e) tile[e] = storage_.g.wide[token(2 * chunk + e / 4, e % 2)][key(e % 4 / 2)];
    } else {
      load_tile(storage_.g.narrow, chunk, tile);
    }
    const float offset[2] = {storage_.gate_offset[key(0)], storage_.gate_offset[key(1)]};
    with_constant_form(gate, [&](const HeadGate& g) {
#pragma unroll
      for (int e = 0; e < 8; ++e) tile[e] = g.decay(tile[e] * g.slope + offset[e % 4 / 2]);
    });
#pragma unroll
    for (int e = 0; e < 8; ++e) tile[e] = token(2 * chunk + e / 4, e % 2) < span_.tokens ? tile[e] : 1;
  }

  /// This lane's share of the sum over a run's tokens, for one of its keys.
  static __device__ __forceinline__ float dot(const Tile& a, const Tile& b, int half) {
    return a[2 * half] * b[2 * half] + a[2 * half + 1] * b[2 * half + 1];
  }

  /// All that was written before a run and is read after it.
  __device__ __forceinline__ void store_passing(int run) const {
    float sums[2] = {terms_.passing[0], terms_.passing[1]};
#pragma unroll
    for (int later = kRuns - 1; later > run; --later) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        sums[half] = sums[half] * decay_[later][half] + dot(reading_q_[later], terms_.read_by_q[later], half) +
                     dot(reading_k_[later], terms_.read_by_k[later], half);
      }
    }
    float sum = scatter_sums<1>(sums);
    sum += __shfl_xor_sync(kAllLanes, sum, 2);
    if (lane_ % 4 < 2) storage_.channels.passing[run][key(lane_ % 2)] = sum;
  }

  /// Takes a later run's reads forward through this one, and this one's writes back through the later one.
  __device__ __forceinline__ void join(int run, int later) {
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      terms_.read_by_q[later][e] *= decay_[run][e / 2];
      terms_.read_by_k[later][e] *= decay_[run][e / 2];
      terms_.written[run][e] *= decay_[later][e / 2];
    }
    constexpr int kPitch = Storage::kPairPitch;
    const float2* const pairs = storage_.pair(run * kRun, later * kRun);
    const int row = lane_ / 4, column = lane_ % 4 * 2;
    const float2 first = pairs[column * kPitch + row], second = pairs[(column + 1) * kPitch + row];
    mma_tf32(terms_.read_by_q[later], writing_k_[run], first.x, second.x);
    mma_tf32(terms_.read_by_k[later], writing_k_[run], first.y, second.y);
    const float4 two = *reinterpret_cast<const float4*>(pairs + row * kPitch + column);
    mma_tf32(terms_.written[run], reading_q_[later], two.x, two.z);
    mma_tf32(terms_.written[run], reading_k_[later], two.y, two.w);
  }

  __device__ __forceinline__ void store_tile(const Tile& tile, typename Storage::FloatRow* rows, int run) const {
#pragma unroll
    for (int e = 0; e < 4; ++e) rows[token(run, e % 2)][key(e / 2)] = tile[e];
  }

  const Operands& operands_;
  Storage& storage_;
  const Span& span_;
  StateTerms<kRuns>& terms_;
  const int lane_ = unhoistable_lane_index();
  const int warp_ = warp_index();

  RunTiles<kRuns> reading_q_, reading_k_, writing_k_;
  float decay_[kRuns][2];  ///< over a whole run
};

}  // namespace tercet::kda::cuda
