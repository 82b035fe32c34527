// Vectors of floats, and the elementary functions that the gates need.

#if defined(TERCET_KDA_CPU_VECTOR_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TERCET_KDA_CPU_VECTOR_INL_H
#undef TERCET_KDA_CPU_VECTOR_INL_H
#else
#define TERCET_KDA_CPU_VECTOR_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include "cpu/scratch.h"

// Unrolling keeps arrays of vectors in registers. Under a sanitizer it only adds minutes of compile time.
#if HWY_IS_ASAN
#define TERCET_UNROLL(count)
#else
#define TERCET_UNROLL(count) HWY_UNROLL(count)
#endif

HWY_BEFORE_NAMESPACE();
namespace tercet::kda::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;

inline constexpr auto kLanes = static_cast<Index>(hn::MaxLanes(Floats()));
static_assert(kLineFloats % kLanes == 0, "padded rows hold whole vectors");

HWY_INLINE Vector zero() { return hn::Zero(Floats()); }
HWY_INLINE Vector splat(float value) { return hn::Set(Floats(), value); }
HWY_INLINE Vector load(const float* from) { return hn::LoadU(Floats(), from); }
HWY_INLINE void store(Vector vector, float* to) { hn::StoreU(vector, Floats(), to); }
HWY_INLINE float sum_lanes(Vector vector) { return hn::GetLane(hn::SumOfLanes(Floats(), vector)); }

HWY_INLINE float dot(const float* left, const float* right, Index size) {
  Vector sum = zero();
  for (Index at = 0; at < size; at += kLanes) {
    sum = hn::MulAdd(load(left + at), load(right + at), sum);
  }
  return sum_lanes(sum);
}

/// Highway's Exp turns NaN into 0, which would hide a diverged gate, and is undefined once it overflows.
HWY_INLINE Vector exponential(Vector x) {
  const Vector bounded = hn::Min(hn::Max(x, splat(-105.0F)), splat(89.0F));
  return hn::IfThenElse(hn::IsNaN(x), x, hn::Exp(Floats(), bounded));
}

/// sigmoid(x) and its slope. Both keep their relative accuracy in either tail.
struct Sigmoid {
  Vector value;
  Vector slope;
  Vector tail;  ///< exp(-|x|)
};

HWY_INLINE Sigmoid sigmoid(Vector x) {
  const Vector tail = exponential(hn::Neg(hn::Abs(x)));
  const Vector upper = splat(1.0F) / (splat(1.0F) + tail);
  const Vector lower = tail * upper;
  return {hn::IfThenElse(hn::Lt(x, zero()), lower, upper), lower * upper, tail};
}

/// Stores `decay`, which is exp(log_decay), at `channel`: near 1 as 1 + expm1(log_decay).
HWY_INLINE void store_decay(Vector log_decay, Vector decay, const StateDecay& to, Index channel) {
  const auto slow = hn::Lt(hn::Abs(log_decay), splat(0.25F));
  store(hn::IfThenElse(slow, splat(1.0F), decay), to.high + channel);
  store(hn::Expm1(Floats(), hn::IfThenElseZero(slow, log_decay)), to.low + channel);
}

/// (high + low) state + change, with the small terms summed first.
HWY_INLINE Vector decay_and_add(Vector state, Vector high, Vector low, Vector change) {
  return hn::MulAdd(state, high, hn::MulAdd(state, low, change));
}

}  // namespace tercet::kda::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
