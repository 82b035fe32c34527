// The convolution of one slab of channels, a token at a time.

#if defined(TERCET_KDA_LAYER_CPU_CONVOLUTION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TERCET_KDA_LAYER_CPU_CONVOLUTION_INL_H
#undef TERCET_KDA_LAYER_CPU_CONVOLUTION_INL_H
#else
#define TERCET_KDA_LAYER_CPU_CONVOLUTION_INL_H
#endif

#include <array>

#include "layer/cpu/lines-inl.h"
#include "layer/sequences.h"

HWY_BEFORE_NAMESPACE();
namespace tercet::kda::layer::cpu::HWY_NAMESPACE {

using SlabLine = Line<kSlabChannels>;

/// The lines of the last kMaxWidth positions, which may be as low as -kMaxWidth.
class Window {
 public:
  SlabLine& operator[](int position) { return lines_[static_cast<unsigned>(position + kMaxWidth) % kMaxWidth]; }

 private:
  std::array<SlabLine, kMaxWidth> lines_;
};

/// A slab's weights and its window of inputs.
class Filter {
 public:
  HWY_NOINLINE Filter(const Convolution& call, Range channels)
      : size(channels.size()), call_(call), first_(channels.first) {
    for (int lag = 0; lag < call.width; ++lag) {
      Row column = dense_row(call.weight, call.weight_dtype).shifted((first_ + 1) * call.width - 1 - lag);
      column.stride = call.width;
      taps[lag].read(column, size);
    }
    if (call.bias == nullptr) {
      bias_.clear(size);
    } else {
      bias_.read(dense_row(call.bias, call.weight_dtype).from(first_), size);
    }
  }

  Row token(const Array& array, const Sequence& sequence, int position) const {
    return row_of(array, call_.dtype, sequence.batch, sequence.start + position, first_);
  }

  Row state(const Array& array, Index slot, int row) const { return row_of(array, call_.dtype, slot, row, first_); }

  /// Takes the inputs before `position`.
  HWY_NOINLINE void seek(const Sequence& sequence, Index slot, int position) {
    for (int at = position + 1 - call_.width; at < position; ++at) {
      if (at < 0 && (slot == kNoSlot || call_.initial_state.data == nullptr)) {
        inputs[at].clear(size);
      } else {
        inputs[at].read(at < 0 ? state(call_.initial_state, slot, call_.width - 1 + at) : token(call_.x, sequence, at),
                        size);
      }
    }
  }

  /// Stores the inputs before `position` as a state.
  HWY_NOINLINE void save(int position, const Array& states, Index slot) {
    for (int row = 0; slot != kNoSlot && row < call_.width - 1; ++row) {
      inputs[position + 1 - call_.width + row].write(state(states, slot, row), size);
    }
  }

  HWY_NOINLINE void clear(const Array& array, const Run& run) const {
    SlabLine zeros;
    zeros.clear(size);
    for (int position = run.first; position < run.last; ++position)
      zeros.write(token(array, run.sequence, position), size);
  }

  /// Takes the input at `position`, and gives the sums before the SiLU.
  HWY_NOINLINE void advance(const Sequence& sequence, int position, SlabLine& sums) {
    inputs[position].read(token(call_.x, sequence, position), size);
    combine(bias_, inputs, position, -1, sums);
  }

  /// result = start + the sum over the lags of tap * window[position + direction * lag].
  HWY_INLINE void combine(const SlabLine& start, Window& window, int position, int direction, SlabLine& result) const {
    const std::array lines{&window[position], &window[position + direction], &window[position + 2 * direction],
                           &window[position + 3 * direction]};
    const int width = call_.width;
    for (Index at = 0, end = size; at < end; at += kLanes) {
      Vector sum = hn::MulAdd(taps[1][at], (*lines[1])[at], hn::MulAdd(taps[0][at], (*lines[0])[at], start[at]));
      if (width > 2) sum = hn::MulAdd(taps[2][at], (*lines[2])[at], sum);
      if (width > 3) sum = hn::MulAdd(taps[3][at], (*lines[3])[at], sum);
      result.set(at, sum);
    }
  }

  std::array<SlabLine, kMaxWidth> taps;  ///< by lag
  Window inputs;
  Index size;

 private:
  const Convolution& call_;
  Index first_;
  SlabLine bias_;
};

HWY_NOINLINE inline void convolve(const ConvolutionForward& call, Filter& filter, const Run& run, bool opening) {
  const Sequence& sequence = run.sequence;
  if (is_padding(call, sequence)) {
    filter.clear(call.y, run);
    return;
  }

  const Index size = filter.size;
  SlabLine y;
  filter.seek(sequence, call.slots.initial_slot(sequence.index), run.first);
  for (int position = run.first; position < run.last; ++position) {
    filter.advance(sequence, position, y);
    for (Index at = 0; at < size; at += kLanes) y.set(at, y[at] * simd::sigmoid(y[at]).value);
    y.write(filter.token(call.y, sequence, position), size);
    if (opening) filter.save(position + 1, call.final_state, call.slots.slot_after(sequence.index, position));
  }
  if (opening && call.final_state.data != nullptr) {
    if (run.last < sequence.length) filter.seek(sequence, kNoSlot, sequence.length);
    filter.save(sequence.length, call.final_state, call.slots.final_slot(sequence.index, sequence.length == 0));
  }
}

inline void convolution_forward(const ConvolutionForward& call, const Job& job) {
  Filter filter(call, job.channels);
  for (Index index = job.sequences.first; index < job.sequences.last; ++index) {
    const Sequence sequence = sequence_at(call, static_cast<int>(index));
    convolve(call, filter, {sequence, 0, least(sequence.length, opening_tokens(call))}, true);
  }
  if (job.tile < 0) return;
  Run run;
  for (Runs runs(call, job.tiling, job.tile); runs.next(call, run);) {
    if (run.sequence.index != kPadding) run.first = most(run.first, opening_tokens(call));
    if (run.first < run.last) convolve(call, filter, run, false);
  }
}

/// Recomputes the sums before the SiLU, and passes their gradients to the inputs and the weights.
class ConvolutionGradient {
 public:
  ConvolutionGradient(const ConvolutionBackward& call, Range channels)
      : filter_(call, channels), call_(call), channels_(channels) {
    for (SlabLine& sum : sums_) sum.clear(filter_.size);
  }

  /// An input's gradient is whole W - 1 tokens later, so this reads that far past the run.
  HWY_NOINLINE void add(const Run& run) {
    const Sequence& sequence = run.sequence;
    if (sequence.index == kPadding) {
      filter_.clear(call_.grad_x, run);
      return;
    }
    const int first = most(run.first, 0);
    const int delay = call_.width - 1;
    filter_.seek(sequence, sequence.index, first);
    for (int position = run.first; position < run.last + delay; ++position) {
      if (position >= 0 && position < sequence.length) {
        advance(sequence, position);
        if (position < run.last) add_to_weights(position);
      } else {
        gradients_[position].clear(filter_.size);
      }
      if (position - delay >= run.first) finish(sequence, position - delay);
    }
  }

  /// `sums` is one tile's [kSumsPerChannel, C].
  void save(const float* sums) {
    for (Index row = 0; row < kSumsPerChannel; ++row) {
      sums_[row].write(dense_row(sums, DType::float32).from(row * call_.channels + channels_.first), filter_.size);
    }
  }

 private:
  void advance(const Sequence& sequence, int position) {
    SlabLine& gradient = gradients_[position];
    filter_.advance(sequence, position, line_);
    gradient.read(filter_.token(call_.grad_y, sequence, position), filter_.size);
    for (Index at = 0, size = filter_.size; at < size; at += kLanes) {
      const simd::Sigmoid gate = simd::sigmoid(line_[at]);
      gradient.set(at, gradient[at] * hn::MulAdd(line_[at], gate.slope, gate.value));
    }
  }

  void add_to_weights(int position) {
    const SlabLine& gradient = gradients_[position];
    const Index size = filter_.size;
    for (int lag = 0; lag < call_.width; ++lag) {
      const SlabLine& input = filter_.inputs[position - lag];
      SlabLine& sum = sums_[lag];
      for (Index at = 0; at < size; at += kLanes) sum.set(at, hn::MulAdd(gradient[at], input[at], sum[at]));
    }
    if (call_.bias == nullptr) return;
    for (Index at = 0; at < size; at += kLanes) sums_.back().set(at, sums_.back()[at] + gradient[at]);
  }

  /// Stores the gradient of an input that may be part of the initial or the final state.
  void finish(const Sequence& sequence, int position) {
    const int initial_row = position + call_.width - 1;
    const int final_row = initial_row - sequence.length;
    if (final_row >= 0 && call_.grad_final_state.data != nullptr) {
      line_.read(filter_.state(call_.grad_final_state, sequence.index, final_row), filter_.size);
    } else {
      line_.clear(filter_.size);
    }
    filter_.combine(line_, gradients_, position, 1, line_);
    line_.write(position < 0 ? filter_.state(call_.grad_initial_state, sequence.index, initial_row)
                             : filter_.token(call_.grad_x, sequence, position),
                filter_.size);
  }

  Filter filter_;
  Window gradients_;
  SlabLine line_;
  std::array<SlabLine, kSumsPerChannel> sums_;
  const ConvolutionBackward& call_;
  Range channels_;
};

inline void convolution_backward(const ConvolutionBackward& call, const Job& job, float* sums) {
  ConvolutionGradient gradient(call, job.channels);
  for (Index index = job.sequences.first; index < job.sequences.last; ++index) {
    gradient.add(initial_run(call, static_cast<int>(index)));
  }
  if (job.tile < 0) return;
  Run run;
  for (Runs runs(call, job.tiling, job.tile); runs.next(call, run);) gradient.add(run);
  gradient.save(sums + Index{job.tile} * kSumsPerChannel * call.channels);
}

}  // namespace tercet::kda::layer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
