#pragma once

#include <cstdint>

#include "layer/cuda/packs.cuh"

// A row lies in neighbouring lanes of one warp, eight elements to a lane. Each thread loads several rows before it
// computes any.

namespace tercet::kda::layer::cuda {

inline constexpr int kNormThreads = 256;
inline constexpr int kPerLane = 8;
inline constexpr int kNormBackwardBlocksPerSm = 2;
static_assert(kMaxHeadSize <= 32 * kPerLane, "a row fits a warp");
static_assert(kMaxHeadSize <= kNormThreads, "a thread for each of the weight's gradients");

/// How many rows a thread has in flight.
template <DType kType>
inline constexpr int kRowsAtOnce = kType == DType::float32 ? 2 : 4;

using Slice = Floats<kPerLane>;

/// How a block's threads share rows.
struct NormGrid {
  int lane_bits;    ///< log2 of the lanes of a row, the last of which may be idle
  int pass_tokens;  ///< rows_per_pass() is this many tokens
  int pass_heads;   ///< and this many heads more

  TERCET_HOST_DEVICE int rows_per_pass() const { return kNormThreads >> lane_bits; }
  __device__ __forceinline__ int row() const { return static_cast<int>(threadIdx.x) >> lane_bits; }
  __device__ __forceinline__ int channel() const {
    return (static_cast<int>(threadIdx.x) & ((1 << lane_bits) - 1)) * kPerLane;
  }

  __device__ __forceinline__ float mean_product(const Slice& left, const Slice& right, float reciprocal_size) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) sum = fmaf(left[i], right[i], sum);
#pragma unroll
    for (int bit = 0; bit < 5; ++bit) {
      const float other = __shfl_xor_sync(0xffffffffU, sum, 1 << bit);  // always, so that rows interleave
      if (bit < lane_bits) sum += other;
    }
    return __fmul_rn(sum, reciprocal_size);
  }
};

/// Where one thread's slice of a row lies in the inputs. Outputs are dense.
struct RowPlace {
  int64_t token;
  int64_t head;

  __device__ __forceinline__ RowPlace(const Norm& call, int64_t row)
      : token(static_cast<int64_t>(static_cast<uint64_t>(row) / static_cast<uint64_t>(call.heads))),
        head(row - token * call.heads) {}

  __device__ __forceinline__ void next_pass(const Norm& call, const NormGrid& grid) {
    token += grid.pass_tokens;
    head += grid.pass_heads;
    if (head >= call.heads) ++token, head -= call.heads;
  }

  __device__ __forceinline__ int64_t in(const Array& array, int channel) const {
    return token * array.outer_stride + head * array.row_stride + channel;
  }
};

template <DType kType>
__device__ __forceinline__ Slice load_norm_weight(const Norm& call, int channel) {
  return channel < call.size ? load_weights<kType, kPerLane>(call.weight, call.weight_dtype, channel) : Slice{};
}

template <DType kType>
__global__ void __launch_bounds__(kNormThreads, 3)
    norm_forward(const __grid_constant__ NormForward call, const NormGrid grid) {
  constexpr int kRows = kRowsAtOnce<kType>;
  const int channel = grid.channel();
  const int64_t first = int64_t{blockIdx.x} * kRows * grid.rows_per_pass() + grid.row();
  const int64_t end = channel < call.size ? call.rows : 0;

  Loaded<kType, kPerLane> xs[kRows], gates[kRows];
  RowPlace place(call, first);
#pragma unroll
  for (int pass = 0; pass < kRows; ++pass, place.next_pass(call, grid)) {
    if (first + pass * grid.rows_per_pass() < end) {
      xs[pass].load(call.x.data, place.in(call.x, channel));
      gates[pass].load(call.gate.data, place.in(call.gate, channel));
    }
  }
  const Slice weight = load_norm_weight<kType>(call, channel);
  const float reciprocal_size = fast_reciprocal(static_cast<float>(call.size));

#pragma unroll
  for (int pass = 0; pass < kRows; ++pass) {
    Slice x = xs[pass].widened();
    const Slice gate = gates[pass].widened();
    const float scale = rsqrtf(grid.mean_product(x, x, reciprocal_size) + call.epsilon);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) x[i] = x[i] * scale * weight[i] * (sigmoid(gate[i]) * (call.silu ? gate[i] : 1));
    if (const int64_t row = first + pass * grid.rows_per_pass(); row < end) {
      store<kType>(x, call.y, row * call.size + channel);
    }
  }
}

struct Activated {
  float value;
  float slope;
};

/// Avoids 1 - sigmoid, so that a saturated gate's slope keeps its relative accuracy.
__device__ __forceinline__ Activated activate(float gate, bool silu) {
  const float tail = fast_exp2(fabsf(gate) * -kLog2E);
  const float upper = fast_reciprocal(1 + tail);
  const float lower = tail * upper;
  const float value = gate < 0 ? lower : upper;
  const float slope = lower * upper;
  return silu ? Activated{gate * value, fmaf(gate, slope, value)} : Activated{value, slope};
}

/// `sums` is [blocks, D].
template <DType kType>
__global__ void __launch_bounds__(kNormThreads, kNormBackwardBlocksPerSm)
    norm_backward(const __grid_constant__ NormBackward call, const NormGrid grid, float* sums) {
  constexpr int kRows = kRowsAtOnce<kType>;
  const int channel = grid.channel();
  const int64_t end = channel < call.size ? call.rows : 0;
  const int64_t block_rows = kRows * grid.rows_per_pass();
  const Slice weight = load_norm_weight<kType>(call, channel);
  const float reciprocal_size = fast_reciprocal(static_cast<float>(call.size));
  Slice grad_weight = {};

  for (int64_t block_first = blockIdx.x * block_rows; block_first < call.rows; block_first += gridDim.x * block_rows) {
    const int64_t first = block_first + grid.row();
    Loaded<kType, kPerLane> xs[kRows], gates[kRows], grad_ys[kRows];
    RowPlace place(call, first);
#pragma unroll
    for (int pass = 0; pass < kRows; ++pass, place.next_pass(call, grid)) {
      if (first + pass * grid.rows_per_pass() < end) {
        xs[pass].load(call.x.data, place.in(call.x, channel));
        gates[pass].load(call.gate.data, place.in(call.gate, channel));
        grad_ys[pass].load(call.grad_y.data, place.in(call.grad_y, channel));
      }
    }
#pragma unroll
    for (int pass = 0; pass < kRows; ++pass) {
      const int64_t row = first + pass * grid.rows_per_pass();
      Slice unit = xs[pass].widened();
      Slice gate = gates[pass].widened();
      Slice gradient = grad_ys[pass].widened();
      const float mean_square = grid.mean_product(unit, unit, reciprocal_size);
      const float scale = row < end ? rsqrtf(mean_square + call.epsilon) : 0;  // an idle row is 0 / 0 if eps is 0
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        const Activated activated = activate(gate[i], call.silu);
        unit[i] *= scale;
        gate[i] = gradient[i] * weight[i] * unit[i] * activated.slope;
        gradient[i] *= activated.value;
        grad_weight[i] = fmaf(gradient[i], unit[i], grad_weight[i]);
        gradient[i] *= weight[i];
      }
      const float along = grid.mean_product(gradient, unit, reciprocal_size);
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) gradient[i] = fmaf(-along, unit[i], gradient[i]) * scale;
      if (row < end) {
        store<kType>(gradient, call.grad_x, row * call.size + channel);
        store<kType>(gate, call.grad_gate, row * call.size + channel);
      }
    }
  }

  __shared__ float shares[kNormThreads * kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) shares[threadIdx.x * kPerLane + i] = grad_weight[i];
  __syncthreads();
  if (static_cast<int>(threadIdx.x) >= call.size) return;
  float sum = 0;
#pragma unroll 1
  for (int row = 0; row < grid.rows_per_pass(); ++row) sum += shares[(row * kPerLane << grid.lane_bits) + threadIdx.x];
  sums[int64_t{blockIdx.x} * call.size + threadIdx.x] = sum;
}

}  // namespace tercet::kda::layer::cuda
