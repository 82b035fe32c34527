#pragma once

#include <cstdint>

#include "layer/cuda/copy_groups.cuh"
#include "layer/cuda/packs.cuh"
#include "layer/sequences.h"

// A thread owns one pack of channels and walks along the tokens, with the window in its registers. Threads share
// nothing, so there is no barrier. The width is a run-time value: lags past it are skipped, not multiplied by zero,
// which would spread an infinity.

namespace tercet::kda::layer::cuda {

inline constexpr int kConvolutionThreads = 128;
inline constexpr int kForwardBlocksPerSm = 4;
inline constexpr int kBackwardBlocksPerSm = 2;

/// Blocks take the slabs of channels of one job after another: first the tiles, then one job for each sequence.
struct ConvolutionGrid {
  Tiling tiling;
  unsigned slabs;

  __device__ __forceinline__ int job() const { return static_cast<int>(blockIdx.x / slabs); }
  __device__ __forceinline__ int pack() const {
    return static_cast<int>(blockIdx.x % slabs * kConvolutionThreads + threadIdx.x);
  }
};

/// One thread's place in a [B, T, C] tensor.
template <DType kType>
struct Cursor {
  Bits<kType>* data;
  int64_t stride;

  __device__ __forceinline__ Cursor(const Array& array, const Sequence& sequence, int position, int channel)
      : data(static_cast<Bits<kType>*>(array.data) + sequence.batch * array.outer_stride +
             (sequence.start + position) * array.row_stride + channel),
        stride(array.row_stride) {}

  __device__ __forceinline__ Bits<kType>* next() {
    data += stride;
    return data - stride;
  }
};

/// Keeps a thread's next tokens on their way into shared memory. Registers could not hold enough to cover the latency.
template <DType kType, int kTensors>
class Prefetcher {
 public:
  static constexpr int kDepth = 8;
  using Ring = uint4[kDepth][kTensors][kConvolutionThreads];

  template <class... Cursors>
  __device__ __forceinline__ Prefetcher(Ring& ring, int tokens, Cursors... sources)
      : ring_(ring), sources_{sources...}, left_(tokens) {
#pragma unroll 1
    for (unsigned stage = 0; stage < kDepth - 1; ++stage) request(stage);
  }

  __device__ __forceinline__ void next(Pack<kType> (&values)[kTensors]) {
    await_copy_groups<kDepth - 2>();
#pragma unroll
    for (int i = 0; i < kTensors; ++i) values[i] = widen<kType>(uint4(ring_[stage_][i][threadIdx.x]));
    request((stage_ + kDepth - 1) % kDepth);
    stage_ = (stage_ + 1) % kDepth;
  }

 private:
  __device__ __forceinline__ void request(unsigned stage) {
    if (left_-- > 0) {
#pragma unroll
      for (int i = 0; i < kTensors; ++i) start_copy(&ring_[stage][i][threadIdx.x], sources_[i].next());
    }
    close_copy_group();
  }

  Ring& ring_;
  Cursor<kType> sources_[kTensors];
  int left_;
  unsigned stage_ = 0;
};

/// The last few values of each channel: lag[0] is the newest.
template <DType kType>
struct Window {
  Pack<kType> lag[kMaxWidth] = {};

  __device__ __forceinline__ void push(const Pack<kType>& values) {
#pragma unroll
    for (int i = kMaxLag; i > 0; --i) lag[i] = lag[i - 1];
    lag[0] = values;
  }

  /// Takes the inputs before `position`.
  __device__ __forceinline__ void load(const Convolution& call, const Sequence& sequence, int64_t slot, int position,
                                       int channel) {
    uint4 bits[kMaxLag] = {};
#pragma unroll
    for (int i = 0; i < kMaxLag; ++i) {
      const int at = position - 1 - i;
      if (i >= call.width - 1) continue;
      if (at >= 0) {
        bits[i] = __ldg(reinterpret_cast<const uint4*>(Cursor<kType>(call.x, sequence, at, channel).data));
      } else if (slot != kNoSlot && call.initial_state.data != nullptr) {
        bits[i] = load_state_row<kType>(call.initial_state, slot, call.width - 1 + at, channel);
      }
    }
#pragma unroll
    for (int i = 0; i < kMaxLag; ++i) lag[i] = widen<kType>(bits[i]);
  }

  __device__ __forceinline__ void save(const ConvolutionForward& call, int64_t slot, int channel) const {
    if (slot == kNoSlot) return;
#pragma unroll
    for (int i = 0; i < kMaxLag; ++i) {
      if (i < call.width - 1) store_state_row<kType>(lag[i], call.final_state, slot, call.width - 2 - i, channel);
    }
  }
};

template <DType kType>
class Filter {
 public:
  __device__ __forceinline__ Filter(const Convolution& call, int channel) : width_(call.width) {
    if (width_ == 2) load_taps<2>(call, channel);
    if (width_ == 3) load_taps<3>(call, channel);
    if (width_ == 4) load_taps<4>(call, channel);
    if (call.bias != nullptr) bias_ = load_weights<kType, kCount>(call.bias, call.weight_dtype, channel);
  }

  __device__ __forceinline__ Pack<kType> apply(const Window<kType>& inputs) const {
    return accumulate<false>(bias_, inputs);
  }

  /// The gradient of the input that lies kMaxLag tokens before the newest gradient of a sum.
  __device__ __forceinline__ Pack<kType> apply_transposed(const Window<kType>& gradients) const {
    return accumulate<true>({}, gradients);
  }

 private:
  static constexpr int kCount = kPerPack<kType>;

  template <int kWidth>
  __device__ __forceinline__ void load_taps(const Convolution& call, int channel) {
    const auto all = load_weights<kType, kCount * kWidth>(call.weight, call.weight_dtype, int64_t{channel} * kWidth);
#pragma unroll
    for (int i = 0; i < kCount * kWidth; ++i) taps_[kWidth - 1 - i % kWidth][i / kWidth] = all[i];
  }

  template <bool kReversed>
  __device__ __forceinline__ Pack<kType> accumulate(Pack<kType> sum, const Window<kType>& window) const {
#pragma unroll
    for (int lag = 0; lag < kMaxWidth; ++lag) {
      if (lag >= 2 && lag >= width_) continue;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        sum[i] = fmaf(taps_[lag][i], window.lag[kReversed ? kMaxLag - lag : lag][i], sum[i]);
      }
    }
    return sum;
  }

  int width_;
  Pack<kType> taps_[kMaxWidth] = {};
  Pack<kType> bias_ = {};
};

template <DType kType>
__device__ __forceinline__ void clear(const Array& array, const Run& run, int channel) {
  Cursor<kType> to(array, run.sequence, run.first, channel);
#pragma unroll 1
  for (int position = run.first; position < run.last; ++position) store<kType>(Pack<kType>{}, to.next(), 0);
}

template <DType kType, bool kOpening>
__device__ __forceinline__ void convolve(const ConvolutionForward& call, const Filter<kType>& filter, const Run& run,
                                         typename Prefetcher<kType, 1>::Ring& ring, int channel) {
  const Sequence& sequence = run.sequence;
  if (is_padding(call, sequence)) return clear<kType>(call.y, run, channel);

  Prefetcher<kType, 1> inputs(ring, run.last - run.first, Cursor<kType>(call.x, sequence, run.first, channel));
  Cursor<kType> y(call.y, sequence, run.first, channel);
  const int final_slot = kOpening ? call.slots.final_slot(sequence.index, sequence.length == 0) : kNoSlot;
  Window<kType> window;
  window.load(call, sequence, kOpening ? call.slots.initial_slot(sequence.index) : kNoSlot, run.first, channel);
  // Unrolled by the window's length, the loop shifts it without moving a register.
#pragma unroll(kOpening ? 1 : kMaxWidth)
  for (int position = run.first; position < run.last; ++position) {
    Pack<kType> x[1];
    inputs.next(x);
    window.push(x[0]);
    Pack<kType> sum = filter.apply(window);
#pragma unroll
    for (int i = 0; i < kPerPack<kType>; ++i) sum[i] *= sigmoid(sum[i]);
    store<kType>(sum, y.next(), 0);
    if constexpr (kOpening) window.save(call, call.slots.slot_after(sequence.index, position), channel);
  }
  if (kOpening && call.final_state.data != nullptr) {
    if (run.last < sequence.length) window.load(call, sequence, kNoSlot, sequence.length, channel);
    window.save(call, final_slot, channel);
  }
}

template <DType kType>
__global__ void __launch_bounds__(kConvolutionThreads, kForwardBlocksPerSm)
    convolution_forward(const __grid_constant__ ConvolutionForward call, const ConvolutionGrid grid) {
  __shared__ typename Prefetcher<kType, 1>::Ring ring;
  const int channel = grid.pack() * kPerPack<kType>;
  if (channel >= call.channels) return;
  const Filter<kType> filter(call, channel);

  if (grid.job() >= grid.tiling.tiles) {
    const Sequence sequence = sequence_at(call, grid.job() - grid.tiling.tiles);
    const Run opening{sequence, 0, least(sequence.length, opening_tokens(call))};
    return convolve<kType, true>(call, filter, opening, ring, channel);
  }
  Run run;
  for (Runs runs(call, grid.tiling, grid.job()); runs.next(call, run);) {
    if (run.sequence.index != kPadding) run.first = most(run.first, opening_tokens(call));
    if (run.first < run.last) convolve<kType, false>(call, filter, run, ring, channel);
  }
}

/// Recomputes the sums before the SiLU, and passes their gradients to the inputs and the weights.
template <DType kType>
class ConvolutionGradient {
 public:
  using Inputs = Prefetcher<kType, 2>;

  __device__ __forceinline__ ConvolutionGradient(const ConvolutionBackward& call, int channel)
      : call_(call), channel_(channel), filter_(call, channel) {}

  /// An input's gradient is whole kMaxLag tokens later, so this reads that far past the run.
  __device__ __forceinline__ void add(const Run& run, typename Inputs::Ring& ring) {
    const Sequence& sequence = run.sequence;
    const int first = most(run.first, 0);
    const int end = run.last + kMaxLag;
    Inputs inputs(ring, least(end, sequence.length) - first, Cursor<kType>(call_.x, sequence, first, channel_),
                  Cursor<kType>(call_.grad_y, sequence, first, channel_));
    Cursor<kType> grad_x(call_.grad_x, sequence, first, channel_);
    inputs_.load(call_, sequence, sequence.index, first, channel_);
    gradients_ = {};

#pragma unroll 1
    for (int position = first; position < end; ++position) {
      if (position == first + kMaxLag) {
        // Away from the run's ends there is nothing to decide.
        for (; position + kMaxWidth <= run.last; position += kMaxWidth) {
#pragma unroll
          for (int step = 0; step < kMaxWidth; ++step) {
            advance(inputs);
            add_to_weights();
            store<kType>(filter_.apply_transposed(gradients_), grad_x.next(), 0);
          }
        }
      }
      if (position < sequence.length) {
        advance(inputs);
      } else {
        gradients_.push({});
      }
      if (position < run.last) add_to_weights();
      if (position - kMaxLag >= run.first) finish(sequence, position - kMaxLag, grad_x);
    }
  }

  /// `sums` is one tile's [kSumsPerChannel, C].
  __device__ __forceinline__ void save(float* sums) const {
#pragma unroll
    for (int row = 0; row < kSumsPerChannel; ++row) {
      store<DType::float32>(sums_[row], sums, int64_t{row} * call_.channels + channel_);
    }
  }

 private:
  static constexpr int kCount = kPerPack<kType>;

  __device__ __forceinline__ void advance(Inputs& inputs) {
    Pack<kType> next[2];
    inputs.next(next);
    inputs_.push(next[0]);
    const Pack<kType> sum = filter_.apply(inputs_);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float gate = sigmoid(sum[i]);
      next[1][i] *= gate * fmaf(sum[i], 1 - gate, 1);
    }
    gradients_.push(next[1]);
  }

  __device__ __forceinline__ void add_to_weights() {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float gradient = gradients_.lag[0][i];
#pragma unroll
      for (int lag = 0; lag < kMaxWidth; ++lag) sums_[lag][i] = fmaf(gradient, inputs_.lag[lag][i], sums_[lag][i]);
      sums_[kMaxWidth][i] += gradient;
    }
  }

  /// Stores the gradient of an input that may be part of the initial or the final state.
  __device__ __forceinline__ void finish(const Sequence& sequence, int position, Cursor<kType>& grad_x) const {
    Pack<kType> gradient = filter_.apply_transposed(gradients_);
    const int final_row = position - sequence.length + call_.width - 1;
    if (final_row >= 0 && call_.grad_final_state.data != nullptr) {
      const auto kept =
          widen<kType>(load_state_row<kType>(call_.grad_final_state, sequence.index, final_row, channel_));
#pragma unroll
      for (int i = 0; i < kCount; ++i) gradient[i] += kept[i];
    }
    if (position >= 0) return store<kType>(gradient, grad_x.next(), 0);
    store_state_row<kType>(gradient, call_.grad_initial_state, sequence.index, position + call_.width - 1, channel_);
  }

  const ConvolutionBackward& call_;
  int channel_;
  Filter<kType> filter_;
  Window<kType> inputs_;
  Window<kType> gradients_;
  Pack<kType> sums_[kSumsPerChannel] = {};
};

template <DType kType>
__global__ void __launch_bounds__(kConvolutionThreads, kBackwardBlocksPerSm)
    convolution_backward(const __grid_constant__ ConvolutionBackward call, const ConvolutionGrid grid, float* sums) {
  __shared__ typename ConvolutionGradient<kType>::Inputs::Ring ring;
  const int channel = grid.pack() * kPerPack<kType>;
  if (channel >= call.channels) return;
  ConvolutionGradient<kType> gradient(call, channel);

  const bool is_tile = grid.job() < grid.tiling.tiles;
  Runs runs = is_tile ? Runs(call, grid.tiling, grid.job()) : Runs();
  Run run = is_tile ? Run() : initial_run(call, grid.job() - grid.tiling.tiles);
  do {
    if (run.sequence.index == kPadding) {
      clear<kType>(call.grad_x, run, channel);
    } else {
      gradient.add(run, ring);
    }
  } while (runs.next(call, run));
  if (is_tile) gradient.save(sums + int64_t{grid.job()} * kSumsPerChannel * call.channels);
}

}  // namespace tercet::kda::layer::cuda
