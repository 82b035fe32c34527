#pragma once

#include "cuda/gradients/span.cuh"

// A span's traffic with device memory, and all that is summed over a token's channels. A few neighbouring lanes share a
// token, 16 bytes at a time.

namespace tercet::kda::cuda {

template <class Variant>
class TokenRows {
  using T = typename Variant::Element;
  using Storage = SpanStorage<Variant>;
  static constexpr int kKeySize = Variant::kKeySize;
  static constexpr int kMaxValueSize = Variant::Chip::kMaxValueSize;
  static constexpr int kLanes = Storage::kThreads / Storage::kTokens;
  /// A lane's share of q or k: pieces of 8 channels.
  static constexpr int kPieces = kKeySize / 8 / kLanes;
  using Share = float[kPieces][8];

 public:
  __device__ TokenRows(const GradientParams& params, Storage& storage, const Span& span)
      : params_(params), operands_(params.operands), storage_(storage), span_(span) {}

  /// Rows past the span's end become zeros. Returns the bits of this token's beta.
  __device__ __forceinline__ uint32_t start_loads() const {
    const int value_bytes = operands_.value_size * sizeof(T);
    if (span_.member == 0) {
      start_copy<T, kKeySize>(operands_.q, span_.key_head, storage_.q[row_]);
      start_copy<T, kKeySize>(operands_.k, span_.key_head, storage_.k[row_]);
    }
    if (operands_.g.dtype == DType::float32) {
      start_copy<float, kKeySize>(operands_.g, span_.head, storage_.g.wide[row_]);
    } else {
      start_copy<T, kKeySize>(operands_.g, span_.head, storage_.g.narrow[row_]);
    }
    start_copy<T, kMaxValueSize>(params_.d_o, span_.head, storage_.values.d_o[row_], value_bytes);
    start_copy<T, kMaxValueSize>(params_.d_v, span_.head, storage_.values.y[row_], value_bytes);
    start_copy<T, kMaxValueSize>(params_.residuals, span_.head, storage_.values.w[row_], value_bytes);

    const TokenTensor& beta = operands_.beta;
    return load_bits(beta.data, beta.dtype, offset_of(beta, span_.batch, token(), span_.head));
  }

  /// Finds this token's factors, and completes the gradient of v. A thread reads only what it copied itself.
  __device__ __forceinline__ void finish_loads(uint32_t beta_bits) const {
    const float raw_beta = to_float(beta_bits, operands_.beta.dtype);
    const float beta = activate_beta(operands_.beta_form, raw_beta);
    finish_copies();
    Share q, k;
    const float query_factor = load_share(storage_.q, q), key_factor = load_share(storage_.k, k);
    if (part_ == 0) {
      storage_.query_factor[row_] = query_factor * operands_.scale;
      storage_.key_factor[row_] = key_factor * beta;
      storage_.beta_slope[row_] = beta_derivative(operands_.beta_form, raw_beta);
    }
    T* const d_v = row_of<T>(params_.d_v, span_.batch, token(), span_.head);
#pragma unroll
    for (int piece = 0; 8 * kLanes * piece < kMaxValueSize; ++piece) {
      if (!exists() || channel(piece) >= operands_.value_size) break;
      float elements[8];
      load_eight(&storage_.values.y[row_][channel(piece)], elements);
#pragma unroll
      for (float& element : elements) element *= beta;
      store_eight(elements, d_v + channel(piece));
    }
  }

  __device__ __forceinline__ void store_gradients() const {
    auto& channels = storage_.channels;
    store_key_gradient(0, channels.read_by_q, storage_.q, params_.d_q);
    store_key_gradient(1, channels.read_by_k, storage_.k, params_.d_k);
    Share d_g;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) load_eight(&channels.written[row_][channel(piece)], d_g[piece]);
    if (params_.d_g.dtype == DType::float32) {
      store_share<float>(d_g, params_.d_g, span_.head);
    } else {
      store_share<T>(d_g, params_.d_g, span_.head);
    }
  }

 private:
  __device__ __forceinline__ bool exists() const { return row_ < span_.tokens; }
  __device__ __forceinline__ int token() const { return span_.first_token + min(row_, span_.tokens - 1); }
  __device__ __forceinline__ int channel(int piece) const { return 8 * (piece * kLanes + part_); }

  template <class Stored, int kMostChannels>
  __device__ __forceinline__ void start_copy(const TokenTensor& tensor, int head, void* row,
                                             int bytes = kMostChannels * sizeof(Stored)) const {
    const auto* const source = reinterpret_cast<const uint4*>(row_of<Stored>(tensor, span_.batch, token(), head));
#pragma unroll
    for (int first = 0; 16 * first < kMostChannels * sizeof(Stored); first += kLanes) {
      if (16 * (first + part_) < bytes) {
        start_copy_or_zero(source + part_ + first, static_cast<uint4*>(row) + part_ + first, exists());
      }
    }
  }

  static __device__ __forceinline__ void load_eight(const T* from, float (&elements)[8]) {
    const uint4 bits = *reinterpret_cast<const uint4*>(from);
    unpack<T, 4>({bits.x, bits.y, bits.z, bits.w}, elements);
  }

  static __device__ __forceinline__ void load_eight(const float* from, float (&elements)[8]) {
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      const float4 four = *reinterpret_cast<const float4*>(from + i);
      elements[i] = four.x, elements[i + 1] = four.y, elements[i + 2] = four.z, elements[i + 3] = four.w;
    }
  }

  static __device__ __forceinline__ void store_eight(const float (&elements)[8], T* to) {
    PackedTile bits;
    pack<T>(elements, bits);
    *reinterpret_cast<uint4*>(to) = {bits[0], bits[1], bits[2], bits[3]};
  }

  static __device__ __forceinline__ void store_eight(const float (&elements)[8], float* to) {
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      *reinterpret_cast<float4*>(to + i) = {elements[i], elements[i + 1], elements[i + 2], elements[i + 3]};
    }
  }

  template <class Stored>
  __device__ __forceinline__ void store_share(const Share& share, const TokenTensor& tensor, int head) const {
    if (!exists()) return;
    Stored* const row = row_of<Stored>(tensor, span_.batch, token(), head);
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) store_eight(share[piece], row + channel(piece));
  }

  static __device__ __forceinline__ float dot(const Share& a, const Share& b) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8 * kPieces; ++i) sum += a[i / 8][i % 8] * b[i / 8][i % 8];
    return sum_over_lanes<kLanes>(sum);
  }

  /// Returns the norm's factor.
  __device__ __forceinline__ float load_share(const typename Storage::KeyRow* rows, Share& share) const {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) load_eight(&rows[row_][channel(piece)], share[piece]);
    return norm_factor(operands_, dot(share, share));
  }

  /// Of q or k. Value heads that share a key head add theirs in order, and the last one stores the sum.
  __device__ __forceinline__ void store_key_gradient(int which, const typename Storage::FloatRow* gradient_rows,
                                                     const typename Storage::KeyRow* rows,
                                                     const TokenTensor& tensor) const {
    const bool is_last = span_.member + 1 == operands_.values_per_key_head;
    Share gradient;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      load_eight(&gradient_rows[row_][channel(piece)], gradient[piece]);
      if (operands_.values_per_key_head == 1) continue;
      float* const sums = params_.group_sums +
                          ((int64_t{2} * blockIdx.x + which) * Storage::kTokens + row_) * kKeySize + channel(piece);
      if (span_.member > 0) {
        float earlier[8];
        load_eight(sums, earlier);
#pragma unroll
        for (int i = 0; i < 8; ++i) gradient[piece][i] += earlier[i];
      }
      if (!is_last) store_eight(gradient[piece], sums);
    }
    if (!is_last) return;

    // A change along a vector does not survive its norm.
    if (operands_.normalize_qk) {
      Share input;
      const float factor = load_share(rows, input);
      const float along = dot(input, gradient) * factor * factor;
#pragma unroll
      for (int i = 0; i < 8 * kPieces; ++i) gradient[i / 8][i % 8] -= along * input[i / 8][i % 8];
    }
    store_share<T>(gradient, tensor, span_.key_head);
  }

  const GradientParams& params_;
  const Operands& operands_;
  Storage& storage_;
  const Span& span_;
  const int thread_ = unhoistable_thread_index();
  const int row_ = thread_ / kLanes;
  const int part_ = thread_ % kLanes;
};

}  // namespace tercet::kda::cuda
