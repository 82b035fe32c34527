// Rows of floats on the stack, between a caller's tensors and the arithmetic.

#if defined(TERCET_KDA_LAYER_CPU_LINES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TERCET_KDA_LAYER_CPU_LINES_INL_H
#undef TERCET_KDA_LAYER_CPU_LINES_INL_H
#else
#define TERCET_KDA_LAYER_CPU_LINES_INL_H
#endif

#include <algorithm>
#include <array>

#include "cpu/transfer-inl.h"
#include "cpu/vector-inl.h"
#include "layer/cpu/work.h"

HWY_BEFORE_NAMESPACE();
namespace tercet::kda::layer::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
namespace simd = kda::cpu::HWY_NAMESPACE;
using kda::cpu::Row;
using simd::kLanes;
using simd::splat;
using simd::Vector;

/// Zeros pad it to whole vectors, so every channel goes through the same instructions.
template <int kCapacity>
class alignas(kda::cpu::kLineBytes) Line {
 public:
  HWY_INLINE Vector operator[](Index at) const { return simd::load(values_.data() + at); }
  HWY_INLINE void set(Index at, Vector vector) { simd::store(vector, values_.data() + at); }

  void clear(Index size) { std::fill_n(values_.data(), kda::cpu::padded(size), 0.0F); }

  HWY_INLINE void read(Row from, Index size) {
    if (!is_plain(from, size)) return simd::load_rows({from, 0}, {1, size}, {values_.data(), 0});
    for (Index at = 0; at < size; at += kLanes) set(at, simd::load(static_cast<const float*>(from.data) + at));
  }

  HWY_INLINE void write(Row to, Index size) {
    if (!is_plain(to, size)) return simd::store_rows({values_.data(), 0}, {1, size}, {to, 0});
    for (Index at = 0; at < size; at += kLanes) simd::store((*this)[at], static_cast<float*>(to.data) + at);
  }

 private:
  static_assert(kCapacity % kda::cpu::kLineFloats == 0, "room for the padding");

  static bool is_plain(Row row, Index size) {
    return row.dtype == DType::float32 && row.stride == 1 && size % kLanes == 0;
  }

  std::array<float, kCapacity> values_;
};

}  // namespace tercet::kda::layer::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
