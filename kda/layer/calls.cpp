#include "layer/calls.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "layer/kernels.h"
#include "layer/params.h"
#include "layer/sequences.h"
#include "problem.h"

namespace tercet::kda::layer {
namespace {

#ifdef TERCET_HAS_CUDA
constexpr bool kHasCuda = true;
#else
constexpr bool kHasCuda = false;
#endif

constexpr std::int64_t kMaxCount = std::int64_t{1} << 30;  // of tokens, sequences or channels, which are ints
constexpr int kGpuChannelMultiple = 8;

using Sizes = std::span<const std::int64_t>;

Sizes shape_of(const TensorView& view) { return {view.shape.data(), static_cast<std::size_t>(view.rank)}; }

std::string text_of(Sizes sizes) {
  std::string text = "[";
  for (const std::int64_t size : sizes) text += (text.size() > 1 ? ", " : "") + std::to_string(size);
  return text + "]";
}

bool is_empty(const TensorView& view) { return std::ranges::count(shape_of(view), 0) > 0; }

void expect(bool holds, std::string_view name, std::string_view rule, const TensorView& view) {
  if (!holds) refuse(name, rule, view.present() ? "shape " + text_of(shape_of(view)) : "none");
}

void expect_shape(std::string_view name, const TensorView& view, std::string_view layout, Sizes sizes) {
  if (!std::ranges::equal(shape_of(view), sizes)) {
    expect(false, name, "have shape " + std::string(layout) + " = " + text_of(sizes), view);
  }
}

void expect_type(std::string_view name, const TensorView& view, DType type, std::string_view model) {
  if (view.dtype != type) {
    refuse(name, "be " + std::string(name_of(type)) + ", like " + std::string(model), name_of(view.dtype));
  }
}

void expect_float(std::string_view name, const TensorView& view) {
  if (view.dtype == DType::int32 || view.dtype == DType::int64) {
    refuse(name, "be float32, bfloat16 or float16", name_of(view.dtype));
  }
}

[[noreturn]] void refuse_strides(std::string_view name, std::string_view rule, const TensorView& view) {
  refuse(name, rule, "strides " + text_of({view.strides.data(), shape_of(view).size()}));
}

bool is_aligned(const void* data) { return reinterpret_cast<std::uintptr_t>(data) % kPackBytes == 0; }

/// Views all dimensions before the last two as one.
Array array_of(std::string_view name, const TensorView& view) {
  const int last = view.rank - 1;
  Array array{.data = view.data, .channel_stride = view.strides.at(last)};
  if (last >= 1 && view.shape.at(last - 1) > 1) array.row_stride = view.strides.at(last - 1);
  std::int64_t inner = 1;
  for (int axis = last - 2; axis >= 0 && !is_empty(view); --axis) {
    if (view.shape.at(axis) == 1) continue;
    if (inner == 1) array.outer_stride = view.strides.at(axis);
    if (view.strides.at(axis) != inner * array.outer_stride) {
      refuse_strides(name, "have leading dimensions that can be viewed as one", view);
    }
    inner *= view.shape.at(axis);
  }
  const int unit = kPackBytes / size_of(view.dtype);
  array.in_packs = is_aligned(view.data) && array.channel_stride == 1 && array.row_stride % unit == 0 &&
                   array.outer_stride % unit == 0;
  return array;
}

/// A tensor of x's shape and type.
Array like_x(std::string_view name, const TensorView& view, const TensorView& x, Place place) {
  expect_shape(name, view, "of x", shape_of(x));
  expect_type(name, view, x.dtype, "x");
  const Array array = array_of(name, view);
  if (place.gpu && !array.in_packs && !is_empty(view)) {
    refuse_strides(name, "have dense rows that are aligned to 16 bytes", view);
  }
  return array;
}

Array states(std::string_view name, const TensorView& view, const Convolution& call, std::int64_t count) {
  if (!view.present()) return {};
  expect_shape(name, view, "[N, W - 1, C]", std::initializer_list<std::int64_t>{count, call.width - 1, call.channels});
  expect_type(name, view, call.dtype, "x");
  return array_of(name, view);
}

void* dense_data(std::string_view name, const TensorView& view, Place place) {
  if (is_empty(view)) return view.data;
  std::int64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0; stride *= view.shape.at(axis--)) {
    if (view.shape.at(axis) > 1 && view.strides.at(axis) != stride) refuse_strides(name, "be contiguous", view);
  }
  if (place.gpu && !is_aligned(view.data)) refuse(name, "be aligned to 16 bytes", "another address");
  return view.data;
}

/// A weight, a bias, or the gradient of one.
void* dense(std::string_view name, const TensorView& view, std::string_view layout,
            std::initializer_list<std::int64_t> sizes, DType type, Place place) {
  expect_shape(name, view, layout, sizes);
  expect_type(name, view, type, "weight");
  return dense_data(name, view, place);
}

void* dense_like_x(std::string_view name, const TensorView& view, const TensorView& x, Place place) {
  like_x(name, view, x, place);
  return dense_data(name, view, place);
}

DType weight_type(const TensorView& weight, const TensorView& x) {
  expect_float("x", x);
  if (weight.dtype != x.dtype && weight.dtype != DType::float32) {
    refuse("weight", "be float32 or of the type of x", name_of(weight.dtype));
  }
  return weight.dtype;
}

IndexTable indices(std::string_view name, const TensorView& view) {
  if (view.dtype != DType::int32 && view.dtype != DType::int64) refuse(name, "be int32 or int64", name_of(view.dtype));
  return IndexTable::of(view);
}

IndexTable per_sequence(std::string_view name, const TensorView& view, const Convolution& call) {
  if (!view.present()) return {};
  expect_shape(name, view, "[N]", std::initializer_list<std::int64_t>{call.sequences});
  return indices(name, view);
}

void check_boundaries(const Convolution& call) {
  std::int64_t previous = 0;
  for (int index = 0; index <= call.sequences; ++index) {
    const std::int64_t value = call.cu_seqlens.at(index);
    if (value < previous || value > call.tokens) {
      refuse("cu_seqlens", "lie between 0 and the " + std::to_string(call.tokens) + " tokens of x and never decrease",
             std::to_string(value) + " at entry " + std::to_string(index));
    }
    previous = value;
  }
}

void check_slots(const ConvolutionForward& call) {
  const SlotTable& slots = call.slots;
  for (int sequence = 0; sequence < call.sequences; ++sequence) {
    const auto check = [&](bool holds, std::string_view name, const char* rule, int limit, const char* unit,
                           std::int64_t found) {
      if (holds) return;
      refuse(name, rule + std::to_string(limit) + unit,
             std::to_string(found) + " for sequence " + std::to_string(sequence));
    };
    for (const auto& [name, table] : {std::pair{"slots", slots.own}, std::pair{"initial_slots", slots.initial}}) {
      for (int column = 0; column < table.columns; ++column) {
        const std::int64_t slot = table.at(sequence, column);
        check(slot < slots.pool_size, name, "be negative or below the ", slots.pool_size, " slots of pool", slot);
      }
    }
    if (slots.accepted_tokens.present()) {
      const std::int64_t accepted = slots.accepted_tokens.at(sequence);
      check(accepted >= 1 && accepted <= slots.own.columns, "num_accepted_tokens", "lie between 1 and the ",
            slots.own.columns, " columns of slots", accepted);
    }
    const int length = sequence_at(call, sequence).length;
    check(!slots.per_token || length <= slots.own.columns || slots.is_padding(sequence), "a sequence",
          "have no more tokens than the ", slots.own.columns, " columns of slots", length);
  }
}

void expect_back_end(Place place) {
  if (place.gpu && !kHasCuda) throw std::invalid_argument("x is on a GPU, but this build has no CUDA kernels");
}

Convolution checked(const ConvolutionInputs& inputs, Place place) {
  const auto& [x, weight, bias, initial_state, cu_seqlens] = inputs;
  expect_back_end(place);
  expect(x.rank == 3 && x.shape[2] > 0, "x", "have shape [B, T, C], with C positive", x);
  expect(std::ranges::max(shape_of(x)) <= kMaxCount && x.shape[0] * x.shape[1] <= kMaxCount, "x",
         "have at most 2^30 tokens and channels", x);
  expect(!place.gpu || x.shape[2] % kGpuChannelMultiple == 0, "x", "have a multiple of 8 channels on a GPU", x);
  expect(weight.rank == 2 && weight.shape[1] >= 2 && weight.shape[1] <= kMaxWidth, "weight",
         "have shape [C, W], with W from 2 to 4", weight);
  Convolution call{.dtype = x.dtype,
                   .weight_dtype = weight_type(weight, x),
                   .batch = static_cast<int>(x.shape[0]),
                   .tokens = static_cast<int>(x.shape[1]),
                   .sequences = static_cast<int>(x.shape[0]),
                   .channels = static_cast<int>(x.shape[2]),
                   .width = static_cast<int>(weight.shape[1]),
                   .x = like_x("x", x, x, place),
                   .initial_state = {},
                   .cu_seqlens = {}};
  call.weight = dense("weight", weight, "[C, W]", {call.channels, call.width}, call.weight_dtype, place);
  if (bias.present()) call.bias = dense("bias", bias, "[C]", {call.channels}, call.weight_dtype, place);
  if (cu_seqlens.present()) {
    expect(cu_seqlens.rank == 1 && cu_seqlens.shape[0] >= 2 && cu_seqlens.shape[0] <= kMaxCount, "cu_seqlens",
           "have shape [N + 1], with N positive and below 2^30", cu_seqlens);
    expect(call.batch == 1, "x", "have a batch of 1, since cu_seqlens packs its sequences", x);
    call.sequences = static_cast<int>(cu_seqlens.shape[0] - 1);
    call.cu_seqlens = indices("cu_seqlens", cu_seqlens);
    if (!place.gpu) check_boundaries(call);
  }
  call.initial_state = states("initial_state", initial_state, call, call.sequences);
  return call;
}

Norm checked(const NormInputs& inputs, Place place) {
  const TensorView& x = inputs.x;
  expect_back_end(place);
  const std::int64_t size = x.present() ? shape_of(x).back() : 0;
  expect(size >= 1 && size <= kMaxHeadSize, "x", "have shape [..., D], with D from 1 to 256", x);
  expect(!place.gpu || size % kGpuChannelMultiple == 0, "x", "have a multiple of 8 for D on a GPU", x);
  if (!std::isfinite(inputs.epsilon) || inputs.epsilon < 0) {
    refuse("eps", "be finite and not negative", std::to_string(inputs.epsilon));
  }
  Norm call{.dtype = x.dtype,
            .weight_dtype = weight_type(inputs.weight, x),
            .rows = 1,
            .heads = x.rank > 1 && !is_empty(x) ? x.shape.at(x.rank - 2) : 1,
            .size = static_cast<int>(size),
            .epsilon = inputs.epsilon,
            .silu = inputs.silu,
            .x = like_x("x", x, x, place),
            .gate = like_x("gate", inputs.gate, x, place)};
  for (const std::int64_t extent : shape_of(x).first(x.rank - 1)) call.rows *= extent;
  call.weight = dense("weight", inputs.weight, "[D]", {size}, call.weight_dtype, place);
  return call;
}

template <class Call>
std::size_t workspace_bytes(const Call& call, Place place) {
  if constexpr (kHasCuda) {
    if (place.gpu) return cuda::count_sums(call) * sizeof(float);
  }
  return cpu::count_sums(call) * sizeof(float);
}

template <class Call, class... Sums>
void run(Place place, const Call& call, Sums... sums) {
  if constexpr (kHasCuda) {
    if (place.gpu) return cuda::run(call, sums..., place.stream);
  }
  return cpu::run(call, sums..., std::max(place.threads, 1));
}

template <class Call>
void run_backward(Place place, const Call& call, Workspace workspace) {
  const std::size_t needed = workspace_bytes(call, place);
  if (workspace.bytes < needed || !is_aligned(workspace.data)) {
    refuse("workspace", "have " + std::to_string(needed) + " bytes, aligned to 16", std::to_string(workspace.bytes));
  }
  run(place, call, static_cast<float*>(workspace.data));
}

}  // namespace

void convolution_forward(const ConvolutionInputs& inputs, const ConvolutionOutputs& outputs, Place place) {
  ConvolutionForward call;
  static_cast<Convolution&>(call) = checked(inputs, place);
  call.y = like_x("y", outputs.y, inputs.x, place);
  call.final_state = states("final_state", outputs.final_state, call, call.sequences);
  run(place, call);
}

void convolution_update(const ConvolutionInputs& inputs, const ConvolutionPool& pool, const TensorView& y,
                        Place place) {
  ConvolutionForward call;
  static_cast<Convolution&>(call) = checked(inputs, place);
  call.y = like_x("y", y, inputs.x, place);
  expect(!inputs.initial_state.present(), "initial_state", "be absent beside pool", inputs.initial_state);
  expect(pool.states.rank == 3 && pool.states.shape[0] <= kMaxCount, "pool",
         "have shape [slots, W - 1, C], with at most 2^30 slots", pool.states);
  call.initial_state = call.final_state = states("pool", pool.states, call, pool.states.shape[0]);
  for (int axis = 0; axis < pool.states.rank; ++axis) {
    if (pool.states.shape.at(axis) > 1 && pool.states.strides.at(axis) == 0) {
      refuse_strides("pool", "have no stride of 0, since it is written", pool.states);
    }
  }

  const TensorView& slots = pool.slots;
  if (slots.rank == 2) {
    expect(slots.shape[0] == call.sequences && slots.shape[1] >= 1 && slots.shape[1] <= kMaxCount, "slots",
           "have shape [N] or [N, M], with a row for each sequence and M positive", slots);
    expect(inputs.cu_seqlens.present() || call.tokens <= slots.shape[1], "slots", "have a column for each token",
           slots);
  } else {
    expect_shape("slots", slots, "[N, M] or [N]", std::initializer_list<std::int64_t>{call.sequences});
    expect(!pool.num_accepted_tokens.present(), "slots", "have shape [N, M] beside num_accepted_tokens", slots);
  }
  call.slots.own = indices("slots", slots);
  call.slots.per_token = slots.rank == 2;
  call.slots.pool_size = static_cast<int>(pool.states.shape[0]);
  call.slots.initial = per_sequence("initial_slots", pool.initial_slots, call);
  call.slots.accepted_tokens = per_sequence("num_accepted_tokens", pool.num_accepted_tokens, call);
  if (!place.gpu) check_slots(call);
  run(place, call);
}

std::size_t convolution_backward_workspace_bytes(const ConvolutionInputs& inputs, Place place) {
  return workspace_bytes(checked(inputs, place), place);
}

void convolution_backward(const ConvolutionInputs& inputs, const ConvolutionOutputs& output_gradients,
                          const ConvolutionGradients& input_gradients, Workspace workspace, Place place) {
  ConvolutionBackward call;
  static_cast<Convolution&>(call) = checked(inputs, place);
  call.grad_y = like_x("the gradient of y", output_gradients.y, inputs.x, place);
  call.grad_final_state = states("the gradient of final_state", output_gradients.final_state, call, call.sequences);
  call.grad_x = like_x("the gradient of x", input_gradients.x, inputs.x, place);
  call.grad_initial_state =
      states("the gradient of initial_state", input_gradients.initial_state, call, call.sequences);
  call.grad_weight = dense("the gradient of weight", input_gradients.weight, "[C, W]", {call.channels, call.width},
                           call.weight_dtype, place);
  if (inputs.bias.present()) {
    call.grad_bias =
        dense("the gradient of bias", input_gradients.bias, "[C]", {call.channels}, call.weight_dtype, place);
  }
  run_backward(place, call, workspace);
}

void norm_forward(const NormInputs& inputs, const TensorView& y, Place place) {
  run(place, NormForward{checked(inputs, place), dense_like_x("y", y, inputs.x, place)});
}

std::size_t norm_backward_workspace_bytes(const NormInputs& inputs, Place place) {
  return workspace_bytes(checked(inputs, place), place);
}

void norm_backward(const NormInputs& inputs, const TensorView& grad_y, const NormGradients& input_gradients,
                   Workspace workspace, Place place) {
  const Norm norm = checked(inputs, place);
  const NormBackward call{
      norm, like_x("the gradient of y", grad_y, inputs.x, place),
      dense_like_x("the gradient of x", input_gradients.x, inputs.x, place),
      dense_like_x("the gradient of gate", input_gradients.gate, inputs.x, place),
      dense("the gradient of weight", input_gradients.weight, "[D]", {norm.size}, norm.weight_dtype, place)};
  run_backward(place, call, workspace);
}

}  // namespace tercet::kda::layer
