// Expert parallelism, for python/tercet/ep. Arrays arrive as addresses: Python owns and has checked them all.
// Each function takes a device (-1 for the CPU), and each step also a stream and a number of multiprocessors.

#include <algorithm>
#include <memory>
#include <vector>

#include "cpu/cpu.h"
#include "cuda/cuda.h"
#include "cuda/inboxes.h"
#include "cuda/layer/layer.h"
#include "ffi.h"
#include "transport/memory.h"

#ifdef TERCET_HAS_CUDA
#include "cuda/runtime.h"
#endif

namespace tercet::ep::binding {
namespace {

using ffi::Arguments;

#ifdef TERCET_HAS_CUDA
constexpr bool kHasCuda = true;
// A fresh thread, such as autograd's, has no context until this binds one.
void use_gpu(int device) { cuda::require(cudaSetDevice(device), "select the device"); }
#else
constexpr bool kHasCuda = false;
void use_gpu(int /*device*/) { throw std::runtime_error("this build of Tercet has no CUDA kernels"); }
#endif

/// Converts each argument to the type of the field that it initialises. Braces evaluate them in order.
class Reader {
 public:
  explicit Reader(Arguments& arguments) : arguments_(arguments), device_(static_cast<int>(integer())) {
    if (on_gpu()) use_gpu(device_);
  }

  int device() const { return device_; }
  bool on_gpu() const { return device_ >= 0; }
  std::int64_t integer() { return arguments_.integer("each argument"); }

  struct Field {
    std::int64_t value;

    template <class T>
    operator T() const {  // NOLINT(*-explicit-constructor)
      if constexpr (std::is_pointer_v<T>) {
        return reinterpret_cast<T>(value);  // NOLINT(performance-no-int-to-ptr)
      } else {
        return static_cast<T>(value);
      }
    }
  };
  Field operator()() { return {integer()}; }

  template <class T>
  Peers<T> peers() {
    return {(*this)(), (*this)()};
  }

  cuda::Launch launch() { return {(*this)(), (*this)()}; }
  Span span() { return {(*this)(), (*this)()}; }
  Scales scales() { return {(*this)(), (*this)(), peers<float>()}; }

  Member member() {
    Reader& in = *this;
    return {.geometry{.ranks = in(), .experts = in(), .top_k = in(), .padding = in(), .rows = in(), .tolerance = in()},
            .rank = in(),
            .header = in()};
  }

  ExpertParts expert_parts() {
    Reader& in = *this;
    return {.member = member(), .experts_to_copy = in(), .part_bytes = in(), .own = in(), .slots = peers<std::byte>()};
  }

  cuda::Inboxes inboxes() {
    Reader& in = *this;
    return {.member = member(),
            .capacity = in(),
            .row_bytes = in(),
            .token_counts = peers<int>(),
            .segments = peers<int>(),
            .weights = peers<float>(),
            .rows = peers<std::byte>(),
            .answers = peers<std::byte>(),
            .ordinals = in(),
            .tallies = in(),
            .segment_ends = in()};
  }

 private:
  Arguments& arguments_;
  int device_;
};

/// Returns the bytes that the step moved between ranks, if it counts them. Only the CPU's do.
template <class Read>
std::size_t run(Arguments& arguments, Read read) {
  Reader in(arguments);
  const cuda::Launch launch = in.launch();
  const auto step = read(in);
  if (in.on_gpu()) {
    if constexpr (kHasCuda) cuda::run(step, launch);
  } else if constexpr (requires { std::int64_t{cpu::run(step)}; }) {
    return cpu::run(step);
  } else if constexpr (requires { cpu::run(step); }) {
    cpu::run(step);
  } else {
    throw std::invalid_argument("this step runs only on a GPU");
  }
  return 0;
}

void count_pairs(Arguments& arguments) {
  run(arguments, [](Reader& in) {
    return CountPairs{.member = in.member(),
                      .tokens = in(),
                      .ids = in(),
                      .ordinals = in(),
                      .scratch = in(),
                      .counts = in.peers<int>()};
  });
}

PlacePairs read_placement(Reader& in) {
  return {
      .member = in.member(),
      .tokens = in(),
      .ids = in(),
      .destinations = in(),
      .scratch = in(),
      .counts = in(),
      .tables{.load = in(), .experts_to_copy = in(), .segment_ends = in(), .padding_ranges = in(), .copy_counts = in()},
      .stamp = in(),
      .pair_links = in(),
      .row_links = in(),
      .report = in(),
      .cluster{.nodes = in(), .node_starts = in(), .shares = in(), .held_slots = in(), .held = in()}};
}

void place_pairs(Arguments& arguments) { run(arguments, read_placement); }

std::size_t scatter_rows(Arguments& arguments) {
  return run(arguments, [](Reader& in) {
    return ScatterRows{.member = in.member(),
                       .tokens = in(),
                       .row_bytes = in(),
                       .destinations = in(),
                       .hidden = in(),
                       .weights = in(),
                       .links = in(),
                       .rows = in.peers<std::byte>(),
                       .row_weights = in.peers<float>(),
                       .row_links = in.peers<int>(),
                       .scales = in.scales(),
                       .due_rows = in.span()};
  });
}

void expand_rows(Arguments& arguments) {
  run(arguments, [](Reader& in) {
    return ExpandRows{.member = in.member(),
                      .row_bytes = in(),
                      .used_rows = in(),
                      .links = in(),
                      .rows = in(),
                      .weights = in(),
                      .links_out = in(),
                      .rows_out = in(),
                      .weights_out = in(),
                      .scales = in.scales(),
                      .due_rows = in.span()};
  });
}

void fold_rows(Arguments& arguments) {
  run(arguments, [](Reader& in) {
    return FoldRows{.member = in.member(),
                    .row_bytes = in(),
                    .element = in(),
                    .used_rows = in(),
                    .links = in(),
                    .rows = in(),
                    .weights = in(),
                    .rows_out = in(),
                    .weights_out = in(),
                    .due_bytes = in.span()};
  });
}

std::size_t gather_rows(Arguments& arguments) {
  return run(arguments, [](Reader& in) {
    return GatherRows{.member = in.member(),
                      .tokens = in(),
                      .row_bytes = in(),
                      .element = in(),
                      .destinations = in(),
                      .rows = in.peers<const std::byte>(),
                      .row_weights = in.peers<const float>(),
                      .hidden = in(),
                      .weights = in(),
                      .due_bytes = in.span()};
  });
}

std::size_t lend_experts(Arguments& arguments) {
  return run(arguments, [](Reader& in) { return LendExperts{in.expert_parts()}; });
}

std::size_t collect_gradients(Arguments& arguments) {
  return run(arguments, [](Reader& in) { return CollectGradients{in.expert_parts(), in()}; });
}

void clear_slots(Arguments& arguments) {
  run(arguments, [](Reader& in) { return ClearSlots{in.expert_parts()}; });
}

void post_tokens(Arguments& arguments) {
  run(arguments,
      [](Reader& in) { return cuda::PostTokens{in.inboxes(), in(), in(), in(), in(), in(), in(), in(), in()}; });
}

void open_inbox(Arguments& arguments) {
  run(arguments, [](Reader& in) { return cuda::OpenInbox{in.inboxes(), in(), in(), in()}; });
}

void answer_tokens(Arguments& arguments) {
  run(arguments, [](Reader& in) { return cuda::AnswerTokens{in.inboxes(), in()}; });
}

void grouped_product(Arguments& arguments) {
  run(arguments, [](Reader& in) {
    return cuda::GroupedProduct{.result = in(),
                                .rows = in(),
                                .segment_ends = in(),
                                .counter = in(),
                                .input_rows = in(),
                                .output_rows = in(),
                                .matrices{.own = in(),
                                          .slots = in(),
                                          .own_count = in(),
                                          .homed = in(),
                                          .outputs = in(),
                                          .inputs = in(),
                                          .kept = in(),
                                          .kept_count = in(),
                                          .kept_places = in()},
                                .own_rows = in.span(),
                                .columns = in.span(),
                                .own_matrices = in()};
  });
}

void gated_activation(Arguments& arguments) {
  run(arguments, [](Reader& in) {
    return cuda::GatedActivation{.activation = in(),
                                 .rows = in(),
                                 .width = in(),
                                 .used_rows = in(),
                                 .gate_up = in(),
                                 .weights = in(),
                                 .values = in(),
                                 .gate_up_gradients = in(),
                                 .weight_gradients = in()};
  });
}

Barrier read_barrier(Reader& in) {
  Barrier barrier{.ranks = in(),
                  .rank = in(),
                  .headers = in.peers<Header>(),
                  .report = in(),
                  .tag = in(),
                  .plan_stamp = in(),
                  .timeout_ns = in()};
  if (const Note* note = in(); note != nullptr) barrier.note = *note;
  return barrier;
}

void gpu_barrier(Arguments& arguments) { run(arguments, read_barrier); }

template <auto kPart>
auto run_barrier_part(Arguments& arguments) {
  Reader in(arguments);
  in.launch();
  return kPart(read_barrier(in));
}

void arrive(Arguments& arguments) { run_barrier_part<cpu::arrive>(arguments); }
std::size_t wait_for_peers(Arguments& arguments) { return run_barrier_part<cpu::wait_for_peers>(arguments) ? 1 : 0; }
void conclude(Arguments& arguments) { run_barrier_part<cpu::conclude>(arguments); }

/// Takes ranks, experts, tokens, top_k, padding and the tolerance.
Geometry read_geometry(Arguments& arguments, std::int64_t& tokens) {
  const std::int64_t ranks = arguments.integer("the number of ranks");
  const std::int64_t experts = arguments.integer("the number of experts");
  tokens = arguments.integer("the number of tokens");
  const std::int64_t top_k = arguments.integer("the number of experts for each token");
  const std::int64_t padding = arguments.integer("token_padding");
  return make_geometry(ranks, experts, tokens, top_k, padding, arguments.precise_real("tolerance"));
}

/// Writes the rows of the receive buffer, the tolerance in millionths, and the sizes of what Python allocates.
void measure(Arguments& arguments) {
  std::int64_t* sizes = Reader::Field{arguments.integer("sizes")};
  std::int64_t tokens = 0;
  const Geometry g = read_geometry(arguments, tokens);
  std::ranges::copy(
      std::array<std::int64_t, 5>{g.rows, g.tolerance, PlanScratch::ints(g, tokens), sizeof(Header), sizeof(Report)},
      sizes);
}

std::size_t granularity(Arguments& arguments) {
  const Reader in(arguments);
  if constexpr (kHasCuda) {
    if (in.on_gpu()) return cuda::granularity();
  }
  return cpu::granularity();
}

std::size_t allocate_shareable(Arguments& arguments) {
  Reader in(arguments);
  const std::size_t bytes = in();
  if constexpr (kHasCuda) {
    if (in.on_gpu()) return cuda::allocate_shareable(bytes);
  }
  return cpu::allocate_shareable(bytes);
}

struct MappedBytes {
  Mapping mapping;
  std::int64_t size = 0;
  DLManagedTensor tensor{};  // NOLINT(bugprone-invalid-enum-default-initialization)
};

/// A tensor of bytes, which keeps the mapping alive.
DLManagedTensor* map_shareable(Arguments& arguments) {
  Reader in(arguments);
  const std::size_t bytes = in();
  std::vector<int> descriptors(in.integer());
  for (int& descriptor : descriptors) descriptor = in();

  auto owner = std::make_unique<MappedBytes>();
  if constexpr (kHasCuda) {
    if (in.on_gpu()) owner->mapping = cuda::map_shareable(bytes, descriptors);
  }
  if (!in.on_gpu()) owner->mapping = cpu::map_shareable(bytes, descriptors);
  owner->size = static_cast<std::int64_t>(bytes * descriptors.size());
  DLManagedTensor& managed = owner->tensor;
  managed.dl_tensor.data = owner->mapping.get();
  managed.dl_tensor.device = in.on_gpu() ? DLDevice{kDLCUDA, in.device()} : DLDevice{kDLCPU, 0};
  managed.dl_tensor.ndim = 1;
  managed.dl_tensor.dtype = {kDLUInt, 8, 1};
  managed.dl_tensor.shape = &owner->size;
  managed.deleter = [](DLManagedTensor* self) { delete static_cast<MappedBytes*>(self->manager_ctx); };
  managed.manager_ctx = owner.release();
  return &managed;
}

std::size_t has_cuda(Arguments& /*none*/) { return kHasCuda ? 1 : 0; }

}  // namespace

TERCET_FFI_EXPORT(has_cuda)
TERCET_FFI_EXPORT(measure)
TERCET_FFI_EXPORT(granularity)
TERCET_FFI_EXPORT(allocate_shareable)
TERCET_FFI_EXPORT(map_shareable)
TERCET_FFI_EXPORT(gpu_barrier)
TERCET_FFI_EXPORT(arrive)
TERCET_FFI_EXPORT(wait_for_peers)
TERCET_FFI_EXPORT(conclude)
TERCET_FFI_EXPORT(count_pairs)
TERCET_FFI_EXPORT(place_pairs)
TERCET_FFI_EXPORT(scatter_rows)
TERCET_FFI_EXPORT(expand_rows)
TERCET_FFI_EXPORT(fold_rows)
TERCET_FFI_EXPORT(gather_rows)
TERCET_FFI_EXPORT(lend_experts)
TERCET_FFI_EXPORT(collect_gradients)
TERCET_FFI_EXPORT(clear_slots)
TERCET_FFI_EXPORT(post_tokens)
TERCET_FFI_EXPORT(open_inbox)
TERCET_FFI_EXPORT(answer_tokens)
TERCET_FFI_EXPORT(grouped_product)
TERCET_FFI_EXPORT(gated_activation)

}  // namespace tercet::ep::binding
