#pragma once

#include "cuda/activations.cuh"
#include "cuda/ptx/warp.cuh"
#include "cuda/segment.cuh"

// Decoding: the recurrence itself, in float32. Its time is that of reading and writing the state once.
//
// A block holds 64 values of one head in registers. A thread has 4 values by 4 keys out of every 32, so that it reads
// 16 bytes at a time in either layout, and a sum over keys stays within 8 lanes.

namespace tercet::kda::cuda {

constexpr int kRecurrentThreads = 128;
constexpr int kValuesPerRecurrentBlock = kRecurrentThreads / 8 * 4;

template <int kKeySize>
struct StatePatch {
  static constexpr int kKeys = kKeySize / 8;

  /// The key that a thread's i-th is.
  static __device__ __forceinline__ int key(int i) { return i / 4 * 32 + threadIdx.x % 8 * 4 + i % 4; }

  /// Calls visit(address, a, b, c, d) for each 16 bytes of the tensor that this thread holds.
  template <bool kKeysAdjacent, class Visit>
  __device__ __forceinline__ void visit(const HeadState<float>& tensor, int first_value, Visit visit) {
    if (tensor.data == nullptr) return;
    float* const values = tensor.at(0, first_value);
    auto& s = elements;
    if constexpr (kKeysAdjacent) {
#pragma unroll
      for (int v = 0; v < 4; ++v) {
#pragma unroll
        for (int i = 0; i < kKeys; i += 4) {
          visit(values + v * tensor.value_stride + key(i), s[i][v], s[i + 1][v], s[i + 2][v], s[i + 3][v]);
        }
      }
    } else {
#pragma unroll
      for (int i = 0; i < kKeys; ++i) visit(values + key(i) * tensor.key_stride, s[i][0], s[i][1], s[i][2], s[i][3]);
    }
  }

  template <bool kKeysAdjacent>
  __device__ __forceinline__ void load(const HeadState<float>& tensor, int first_value) {
    visit<kKeysAdjacent>(tensor, first_value, [](float* at, float& a, float& b, float& c, float& d) {
      const float4 four = __ldcs(reinterpret_cast<const float4*>(at));
      a = four.x, b = four.y, c = four.z, d = four.w;
    });
  }

  template <bool kKeysAdjacent>
  __device__ __forceinline__ void store(const HeadState<float>& tensor, int first_value) {
    visit<kKeysAdjacent>(tensor, first_value, [](float* at, float a, float b, float c, float d) {
      __stcs(reinterpret_cast<float4*>(at), float4{a, b, c, d});
    });
  }

  float elements[kKeys][4]{};
};

/// One element of a tensor, token after token.
class TokenCursor {
 public:
  __device__ TokenCursor(const TokenTensor& tensor, const Segment& segment, int head, int channel)
      : tensor_(tensor),
        at_(static_cast<char*>(tensor.data) +
            (offset_of(tensor, segment.batch, segment.start, head) + channel) * size_of(tensor.dtype)) {}

  template <class Element>
  __device__ __forceinline__ Element* next() {
    void* const current = at_;
    at_ += tensor_.token_stride * size_of(tensor_.dtype);
    return static_cast<Element*>(current);
  }

 private:
  const TokenTensor& tensor_;
  char* at_;
};

/// The tokens between the start of a chunk and a saved position in it. There are none if the save is unused.
__device__ __forceinline__ Segment tokens_before_save(const Operands& operands, int sequence, const Save& save) {
  Segment segment = segment_of_sequence(operands, sequence);
  const int position = save.position >= 0 && save.position <= segment.length ? static_cast<int>(save.position) : 0;
  segment.start += position / kChunk * kChunk;
  segment.length = operands.slots.is_padding(sequence) ? 0 : position % kChunk;
  return segment;
}

/// The flags say whether keys are adjacent in the initial and the final state. Each layout wants its own registers.
template <class Variant, bool kReadsByKey, bool kWritesByKey>
__global__ void __launch_bounds__(kRecurrentThreads, Variant::kKeySize > 128 ? 2 : 3)
    recurrent_kernel(const __grid_constant__ RecurrentParams params) {
  using T = typename Variant::Element;
  constexpr int kKeySize = Variant::kKeySize;
  constexpr int kChannels = (kKeySize + kRecurrentThreads - 1) / kRecurrentThreads;  // that a thread stages
  using Patch = StatePatch<kKeySize>;
  // Two tokens' worth, so that one barrier a token is enough.
  __shared__ struct alignas(16) {
    float q[kKeySize], k[kKeySize], decay[kKeySize];
  } staged[2];

  const Operands& operands = params.operands;
  const SlotTable& slots = operands.slots;
  const int blocks_per_head = operands.value_size / kValuesPerRecurrentBlock;
  const int part = blockIdx.x % blocks_per_head;
  const int head = blockIdx.x / blocks_per_head % operands.value_heads;
  const int first_value = part * kValuesPerRecurrentBlock + threadIdx.x / 8 * 4;
  int sequence = blockIdx.x / blocks_per_head / operands.value_heads;

  Patch patch;
  auto& state = patch.elements;
  Segment segment;
  int first_slot, last_slot;
  if (params.finishes_saves) {
    const int saves = slots.save_slots.columns;
    const Save save = slots.save(sequence / saves, sequence % saves);
    sequence /= saves;
    segment = tokens_before_save(operands, sequence, save);
    if (segment.length == 0) return;
    first_slot = last_slot = save.slot;
  } else {
    first_slot = slots.initial_slot(sequence);
  }
  patch.template load<kReadsByKey>({params.initial_state, first_slot, head}, first_value);
  if (!params.finishes_saves) {
    segment = segment_of_sequence(operands, sequence);
    last_slot = slots.final_slot(sequence, segment.length == 0);
    const Eraser eraser{params.o, head, operands.value_size, static_cast<int>(threadIdx.x), kRecurrentThreads};
    if (part == 0) eraser.clear_margins(operands, sequence);
    if (slots.is_padding(sequence)) {
      if (part == 0) eraser.clear(segment.batch, segment.start, segment.length);
      return;
    }
  }

  const int key_head = head / operands.values_per_key_head;
  const int channel = threadIdx.x % kKeySize;
  const HeadGate gate(operands, head);
  float gate_offsets[kChannels];
#pragma unroll
  for (int c = 0; c < kChannels; ++c) {
    gate_offsets[c] = gate.offset(operands, int64_t{head} * kKeySize + channel + c * kRecurrentThreads);
  }

  TokenCursor q(operands.q, segment, key_head, channel), k(operands.k, segment, key_head, channel);
  TokenCursor g(operands.g, segment, head, channel), beta(operands.beta, segment, head, 0);
  TokenCursor values(operands.v, segment, head, first_value), outputs(params.o, segment, head, first_value);

#pragma unroll 1
  for (int token = 0; token < segment.length; ++token) {
    const uint16_t *const q_row = q.next<uint16_t>(), *const k_row = k.next<uint16_t>();
    const void* const g_row = g.next<void>();
    const uint32_t beta_bits = load_bits(beta.next<void>(), operands.beta.dtype, 0);
    const uint2 v_bits = *values.next<uint2>();
    auto& inputs = staged[token % 2];
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      const int at = c * kRecurrentThreads;
      const uint32_t q_bits = q_row[at], k_bits = k_row[at], g_bits = load_bits(g_row, operands.g.dtype, at);
      if (threadIdx.x >= kKeySize) continue;
      inputs.q[channel + at] = unpack<T>(q_bits).x;
      inputs.k[channel + at] = unpack<T>(k_bits).x;
      inputs.decay[channel + at] = gate.decay(to_float(g_bits, operands.g.dtype) * gate.slope + gate_offsets[c]);
    }
    __syncthreads();

    // Decay the state, and recall what it holds for the key.
    float recalled[4]{}, k_squares = 0;
#pragma unroll
    for (int i = 0; i < Patch::kKeys; ++i) {
      const float key = inputs.k[Patch::key(i)], decay = inputs.decay[Patch::key(i)];
      k_squares += key * key;
#pragma unroll
      for (int v = 0; v < 4; ++v) state[i][v] *= decay, recalled[v] += key * state[i][v];
    }
    const float key_factor = norm_factor(operands, sum_over_lanes<8>(k_squares));
    const float write_factor = key_factor * activate_beta(operands.beta_form, to_float(beta_bits, operands.beta.dtype));
    float written[4];
    unpack<T>({v_bits.x, v_bits.y}, written);
#pragma unroll
    for (int v = 0; v < 4; ++v) written[v] = write_factor * (written[v] - key_factor * sum_over_lanes<8>(recalled[v]));

    // Write the difference, and read with the query.
    float o[4]{}, q_squares = 0;
#pragma unroll
    for (int i = 0; i < Patch::kKeys; ++i) {
      const float key = inputs.k[Patch::key(i)], query = inputs.q[Patch::key(i)];
      q_squares += query * query;
#pragma unroll
      for (int v = 0; v < 4; ++v) state[i][v] += key * written[v], o[v] += query * state[i][v];
    }
    const float query_factor = operands.scale * norm_factor(operands, sum_over_lanes<8>(q_squares));
#pragma unroll
    for (float& element : o) element = query_factor * sum_over_lanes<8>(element);
    uint2* const output = outputs.next<uint2>();
    if (threadIdx.x % 8 == 0 && !params.finishes_saves) *output = {pack<T>(o[0], o[1]), pack<T>(o[2], o[3])};
    if (slots.per_token) {
      patch.template store<kWritesByKey>({params.final_state, slots.slot_after(sequence, token), head}, first_value);
    }
  }
  patch.template store<kWritesByKey>({params.final_state, last_slot, head}, first_value);
}

template <class Variant>
cudaError_t launch_recurrent(const RecurrentParams& params, cudaStream_t stream) {
  const Operands& operands = params.operands;
  const int64_t blocks = int64_t{operands.sequences} * (params.finishes_saves ? operands.slots.save_slots.columns : 1) *
                         operands.value_heads * (operands.value_size / kValuesPerRecurrentBlock);
  if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  const auto by_key = [](const StateTensor& state, const StateTensor& if_absent) {
    return (state.data != nullptr ? state : if_absent).key_stride == 1;
  };
  void (*const kernels[2][2])(RecurrentParams) = {
      {recurrent_kernel<Variant, false, false>, recurrent_kernel<Variant, false, true>},
      {recurrent_kernel<Variant, true, false>, recurrent_kernel<Variant, true, true>}};
  const auto kernel =
      kernels[by_key(params.initial_state, params.final_state)][by_key(params.final_state, params.initial_state)];
  kernel<<<blocks, kRecurrentThreads, 0, stream>>>(params);
  return cudaGetLastError();
}

}  // namespace tercet::kda::cuda
