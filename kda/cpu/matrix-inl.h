// Products and copies of small matrices whose sides are multiples of a cache line.

#if defined(TERCET_KDA_CPU_MATRIX_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TERCET_KDA_CPU_MATRIX_INL_H
#undef TERCET_KDA_CPU_MATRIX_INL_H
#else
#define TERCET_KDA_CPU_MATRIX_INL_H
#endif

#include <algorithm>
#include <array>

#include "cpu/prefetch.h"
#include "cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tercet::kda::cpu::HWY_NAMESPACE {

/// A tile of two vectors by this many rows fills half the registers.
inline constexpr Index kTileRows = HWY_ARCH_ARM_A64 || kLanes == 16 ? 8 : 4;

struct Extent {
  Index rows;
  Index columns;
};

/// A product's left side. Its elements are broadcast one by one, so a transpose costs nothing.
struct Factor {
  const float* data;
  Index row_stride;
  Index depth_stride;
  Index depth;
};

HWY_INLINE Factor plain(Matrix matrix, Index depth) { return {matrix.data, matrix.pitch, 1, depth}; }
HWY_INLINE Factor transposed(Matrix matrix, Index depth) { return {matrix.data, 1, matrix.pitch, depth}; }

template <Index kWidth, typename Finish>
HWY_INLINE void multiply_tile(Factor left, Matrix right, Index first_row, Index column, Finish finish) {
  std::array<std::array<Vector, kWidth>, kTileRows> sums;
  for (auto& row : sums) {
    for (Vector& sum : row) {
      sum = zero();
    }
  }
  const float* factors = left.data + (first_row * left.row_stride);
  const float* vectors = right.data + column;
  for (Index step = 0; step < left.depth; ++step, factors += left.depth_stride, vectors += right.pitch) {
    TERCET_UNROLL(8)
    for (Index row = 0; row < kTileRows; ++row) {
      const Vector factor = splat(factors[row * left.row_stride]);
      for (Index part = 0; part < kWidth; ++part) {
        sums[row][part] = hn::MulAdd(factor, load(vectors + (part * kLanes)), sums[row][part]);
      }
    }
  }
  TERCET_UNROLL(8)
  for (Index row = 0; row < kTileRows; ++row) {
    for (Index part = 0; part < kWidth; ++part) {
      finish(first_row + row, column + (part * kLanes), sums[row][part]);
    }
  }
}

/// Calls finish(row, column, vector) for each vector of the product. Every element is summed in the same order.
template <typename Finish>
HWY_INLINE void multiply_tiles(Factor left, Matrix right, Extent extent, Prefetcher& prefetcher, Finish finish) {
  Index column = 0;
  for (; column + (2 * kLanes) <= extent.columns; column += 2 * kLanes) {
    for (Index row = 0; row < extent.rows; row += kTileRows) {
      prefetcher.step();
      multiply_tile<2>(left, right, row, column, finish);
    }
  }
  if constexpr (kLanes == kLineFloats) {
    for (Index row = 0; column < extent.columns && row < extent.rows; row += kTileRows) {
      prefetcher.step();
      multiply_tile<1>(left, right, row, column, finish);
    }
  }
}

/// product <- left right
HWY_NOINLINE inline void multiply(Factor left, Matrix right, Extent extent, Matrix product, Prefetcher& prefetcher) {
  multiply_tiles(left, right, extent, prefetcher,
                 [product](Index row, Index column, Vector sum) HWY_ATTR { store(sum, product[row] + column); });
}

/// state <- diag(decay) state + left right
HWY_NOINLINE inline void advance(Factor left, Matrix right, Extent extent, StateDecay decay, Matrix state,
                                 Prefetcher& prefetcher) {
  multiply_tiles(left, right, extent, prefetcher, [decay, state](Index row, Index column, Vector sum) HWY_ATTR {
    float* at = state[row] + column;
    store(decay_and_add(load(at), splat(decay.high[row]), splat(decay.low[row]), sum), at);
  });
}

/// Transposes a square of kLanes rows, by log2(kLanes) rounds of the inverse perfect shuffle.
HWY_INLINE void transpose_square(Matrix from, Matrix to) {
  std::array<Vector, kLanes> rows;
  TERCET_UNROLL(16)
  for (Index row = 0; row < kLanes; ++row) {
    rows[row] = load(from[row]);
  }
#if HWY_TARGET != HWY_SCALAR
  TERCET_UNROLL(4)
  for (Index done = 1; done < kLanes; done *= 2) {
    std::array<Vector, kLanes> next;
    TERCET_UNROLL(8)
    for (Index pair = 0; pair < kLanes / 2; ++pair) {
      next[pair] = hn::ConcatEven(Floats(), rows[(2 * pair) + 1], rows[2 * pair]);
      next[pair + (kLanes / 2)] = hn::ConcatOdd(Floats(), rows[(2 * pair) + 1], rows[2 * pair]);
    }
    TERCET_UNROLL(16)
    for (Index row = 0; row < kLanes; ++row) {
      rows[row] = next[row];
    }
  }
#endif
  TERCET_UNROLL(16)
  for (Index row = 0; row < kLanes; ++row) {
    store(rows[row], to[row]);
  }
}

/// `extent` is that of `from`.
HWY_NOINLINE inline void transpose(Matrix from, Extent extent, Matrix to) {
  for (Index row = 0; row < extent.rows; row += kLanes) {
    for (Index column = 0; column < extent.columns; column += kLanes) {
      transpose_square({from[row] + column, from.pitch}, {to[column] + row, to.pitch});
    }
  }
}

inline void copy(Matrix from, Extent extent, Matrix to) {
  for (Index row = 0; row < extent.rows; ++row) {
    std::copy_n(from[row], extent.columns, to[row]);
  }
}

inline void fill(Matrix matrix, Extent extent, float value) {
  for (Index row = 0; row < extent.rows; ++row) {
    for (Index column = 0; column < extent.columns; column += kLanes) {
      store(splat(value), matrix[row] + column);
    }
  }
}

}  // namespace tercet::kda::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
