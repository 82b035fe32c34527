// The gated RMS norm, a row at a time.

#if defined(TERCET_KDA_LAYER_CPU_GATED_NORM_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TERCET_KDA_LAYER_CPU_GATED_NORM_INL_H
#undef TERCET_KDA_LAYER_CPU_GATED_NORM_INL_H
#else
#define TERCET_KDA_LAYER_CPU_GATED_NORM_INL_H
#endif

#include <cmath>

#include "layer/cpu/lines-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tercet::kda::layer::cpu::HWY_NAMESPACE {

using HeadLine = Line<kMaxHeadSize>;

HWY_INLINE float mean_product(const HeadLine& left, const HeadLine& right, Index size) {
  Vector sum = simd::zero();
  for (Index at = 0; at < size; at += kLanes) sum = hn::MulAdd(left[at], right[at], sum);
  return simd::sum_lanes(sum) / static_cast<float>(size);
}

HWY_INLINE Vector reciprocal_rms(const HeadLine& x, const Norm& call) {
  return splat(1 / std::sqrt(mean_product(x, x, call.size) + call.epsilon));
}

/// Counts rows as tokens and heads, without dividing for each.
class RowCounter {
 public:
  RowCounter(const Norm& call, Index row) : call_(call), token_(row / call.heads), head_(row % call.heads) {}

  Row in(const Array& array) const { return row_of(array, call_.dtype, token_, head_); }
  Row in_dense(void* data) const {
    return dense_row(data, call_.dtype).from((token_ * call_.heads + head_) * call_.size);
  }

  void advance() {
    if (++head_ < call_.heads) return;
    head_ = 0;
    ++token_;
  }

 private:
  const Norm& call_;
  Index token_;
  Index head_;
};

inline void norm_forward(const NormForward& call, Range rows) {
  const Index size = call.size;
  HeadLine weight;
  HeadLine x;
  HeadLine gate;
  weight.read(dense_row(call.weight, call.weight_dtype), size);
  RowCounter row(call, rows.first);
  for (Index left = rows.size(); left > 0; --left, row.advance()) {
    x.read(row.in(call.x), size);
    gate.read(row.in(call.gate), size);
    const Vector scale = reciprocal_rms(x, call);
    for (Index at = 0; at < size; at += kLanes) {
      const Vector sigmoid = simd::sigmoid(gate[at]).value;
      x.set(at, x[at] * scale * weight[at] * (call.silu ? gate[at] * sigmoid : sigmoid));
    }
    x.write(row.in_dense(call.y), size);
  }
}

/// `sums` is these rows' share of the weight's gradient.
inline void norm_backward(const NormBackward& call, Range rows, float* sums) {
  const Index size = call.size;
  HeadLine weight;
  HeadLine grad_weight;
  HeadLine unit;
  HeadLine gate;
  HeadLine gradient;
  weight.read(dense_row(call.weight, call.weight_dtype), size);
  grad_weight.clear(size);
  RowCounter row(call, rows.first);
  for (Index left = rows.size(); left > 0; --left, row.advance()) {
    unit.read(row.in(call.x), size);
    gate.read(row.in(call.gate), size);
    gradient.read(row.in(call.grad_y), size);
    const Vector scale = reciprocal_rms(unit, call);
    for (Index at = 0; at < size; at += kLanes) {
      const simd::Sigmoid sigmoid = simd::sigmoid(gate[at]);
      const Vector slope = call.silu ? hn::MulAdd(gate[at], sigmoid.slope, sigmoid.value) : sigmoid.slope;
      const Vector gated = gradient[at] * (call.silu ? gate[at] * sigmoid.value : sigmoid.value);
      unit.set(at, unit[at] * scale);
      gate.set(at, gradient[at] * weight[at] * unit[at] * slope);
      grad_weight.set(at, hn::MulAdd(gated, unit[at], grad_weight[at]));
      gradient.set(at, gated * weight[at]);
    }
    const Vector along = splat(mean_product(gradient, unit, size));
    for (Index at = 0; at < size; at += kLanes) gradient.set(at, hn::NegMulAdd(along, unit[at], gradient[at]) * scale);
    gradient.write(row.in_dense(call.grad_x), size);
    gate.write(row.in_dense(call.grad_gate), size);
  }
  grad_weight.write(dense_row(sums, DType::float32), size);
}

}  // namespace tercet::kda::layer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
