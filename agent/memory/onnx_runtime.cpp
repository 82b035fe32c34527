#include "memory/onnx_runtime.h"

#include <dlfcn.h>

#include <array>
#include <cstdlib>

#include "common/error.h"

namespace tercet::agent {

// Places in OrtApi, the runtime's table of C functions. Its releases only ever append to that table.
enum class OnnxEncoder::Slot : std::uint8_t {
  get_error_message = 2,
  create_env = 3,
  disable_telemetry_events = 6,
  create_session = 7,
  run = 9,
  create_session_options = 10,
  disable_mem_pattern = 17,
  disable_cpu_mem_arena = 19,
  set_intra_op_num_threads = 24,
  session_get_input_count = 30,
  session_get_input_name = 36,
  session_get_output_name = 37,
  create_tensor_with_data = 49,
  get_tensor_mutable_data = 51,
  get_tensor_element_type = 60,
  get_dimensions_count = 61,
  get_dimensions = 62,
  get_tensor_type_and_shape = 65,
  create_cpu_memory_info = 69,
  allocator_free = 76,
  get_default_allocator = 78,
  release_env = 92,
  release_status = 93,
  release_memory_info = 94,
  release_session = 95,
  release_value = 96,
  release_tensor_type_and_shape = 99,
  release_session_options = 100,
};

namespace {

constexpr std::uint32_t kOrtApiVersion = 11;
constexpr int kOrtLogFatal = 4;
constexpr int kOrtFloat = 1;
constexpr int kOrtInt64 = 7;

// NOLINTBEGIN(concurrency-mt-unsafe): the environment is written once, before any thread starts.

// The runtime's official builds send telemetry to their maker, past the deployment's boundary. Only this variable
// stops all of it.
[[gnu::constructor]] void forbid_telemetry() { setenv("ORT_DISABLE_TELEMETRY", "1", 1); }

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

void* const* load_function_table(const std::filesystem::path& runtime) {
  if (variable("ORT_DISABLE_TELEMETRY") != "1")
    throw Error(Fault::invalid, "ORT_DISABLE_TELEMETRY must stay 1, or ONNX Runtime reports to its maker");
  void* library = dlopen(runtime.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  if (library == nullptr)
    throw Error(Fault::invalid, std::string("a local embedder needs ONNX Runtime (") + dlerror() +
                                    "). Run `pip install onnxruntime` in the environment that holds this program, or "
                                    "set TERCET_ONNXRUNTIME to the path of libonnxruntime.so");
  struct ApiBase {
    void* const* (*table)(std::uint32_t version);
  };
  const auto base = reinterpret_cast<const ApiBase* (*)()>(dlsym(library, "OrtGetApiBase"));
  void* const* table = base != nullptr ? base()->table(kOrtApiVersion) : nullptr;
  if (table == nullptr) throw Error(Fault::invalid, runtime.string() + " is not ONNX Runtime 1.11 or later");
  return table;
}

// NOLINTEND(concurrency-mt-unsafe)

std::filesystem::path entry_starting_with(const std::filesystem::path& folder, std::string_view start) {
  std::filesystem::path last;
  std::error_code absent;
  for (const auto& entry : std::filesystem::directory_iterator(folder, absent))
    if (entry.path().filename().string().starts_with(start)) last = std::max(last, entry.path());
  return last;
}

}  // namespace

std::filesystem::path find_onnx_runtime() {
  constexpr std::string_view kName = "libonnxruntime.so";
  if (std::filesystem::path chosen = variable("TERCET_ONNXRUNTIME"); !chosen.empty()) return chosen;
  std::error_code unknown;
  const auto prefix = std::filesystem::read_symlink("/proc/self/exe", unknown).parent_path().parent_path();
  for (const std::filesystem::path& root : {prefix, std::filesystem::path(variable("VIRTUAL_ENV"))}) {
    if (root.empty()) continue;
    if (auto found = entry_starting_with(root / "lib", kName); !found.empty()) return found;
    for (const auto& python : std::filesystem::directory_iterator(root / "lib", unknown))
      if (auto found = entry_starting_with(python.path() / "site-packages/onnxruntime/capi", kName); !found.empty())
        return found;
  }
  return "libonnxruntime.so.1";
}

template <class Result, class... Arguments>
auto OnnxEncoder::function(Slot slot) const {
  return reinterpret_cast<Result (*)(Arguments...)>(table_[static_cast<std::size_t>(slot)]);
}

template <class... Arguments>
void OnnxEncoder::call(Slot slot, Arguments... arguments) const {
  const Handle status(function<void*, Arguments...>(slot)(arguments...), function<void, void*>(Slot::release_status));
  if (status)
    throw Error(Fault::invalid, "ONNX Runtime cannot run " + model_.string() + ": " +
                                    function<const char*, void*>(Slot::get_error_message)(status.get()));
}

template <class... Arguments>
OnnxEncoder::Handle OnnxEncoder::create(Slot release, Slot slot, Arguments... arguments) const {
  void* made = nullptr;
  call(slot, arguments..., &made);
  return {made, function<void, void*>(release)};
}

std::string OnnxEncoder::name_of(Slot slot, std::size_t index) const {
  void* allocator = nullptr;
  char* allocated = nullptr;
  call(Slot::get_default_allocator, &allocator);
  call(slot, session_.get(), index, allocator, &allocated);
  std::string name = allocated;
  call(Slot::allocator_free, allocator, allocated);
  return name;
}

OnnxEncoder::OnnxEncoder(const std::filesystem::path& runtime, std::filesystem::path model)
    : model_(std::move(model)), table_(load_function_table(runtime)) {
  environment_ = create(Slot::release_env, Slot::create_env, kOrtLogFatal, "tercet");
  call(Slot::disable_telemetry_events, environment_.get());
  const Handle options = create(Slot::release_session_options, Slot::create_session_options);
  // Its pool of threads spins, and its arena never shrinks: both would take from the language model.
  call(Slot::set_intra_op_num_threads, options.get(), 1);
  call(Slot::disable_cpu_mem_arena, options.get());
  call(Slot::disable_mem_pattern, options.get());
  session_ = create(Slot::release_session, Slot::create_session, environment_.get(), model_.c_str(), options.get());
  memory_ = create(Slot::release_memory_info, Slot::create_cpu_memory_info, 0, 0);

  std::size_t count = 0;
  call(Slot::session_get_input_count, session_.get(), &count);
  for (std::size_t index = 0; index < count; ++index) {
    const std::string& name = inputs_.emplace_back(name_of(Slot::session_get_input_name, index));
    if (name != "input_ids" && name != "attention_mask" && name != "token_type_ids")
      throw Error(Fault::invalid, model_.string() + " is not a text encoder: it takes \"" + name + '"');
  }
  output_ = name_of(Slot::session_get_output_name, 0);
}

OnnxEncoder::States OnnxEncoder::encode(std::span<const std::int64_t> tokens, std::size_t texts) const {
  const std::vector<std::int64_t> ones(tokens.size(), 1);
  const std::vector<std::int64_t> zeros(tokens.size(), 0);
  const std::array<std::int64_t, 2> shape = {static_cast<std::int64_t>(texts),
                                             static_cast<std::int64_t>(tokens.size() / texts)};
  std::vector<Handle> tensors;
  std::vector<void*> values;
  std::vector<const char*> names;
  for (const std::string& name : inputs_) {
    const std::int64_t* data = name == "attention_mask" ? ones.data() : zeros.data();
    if (name == "input_ids") data = tokens.data();
    tensors.push_back(create(Slot::release_value, Slot::create_tensor_with_data, memory_.get(), data,
                             tokens.size_bytes(), shape.data(), shape.size(), kOrtInt64));
    values.push_back(tensors.back().get());
    names.push_back(name.c_str());
  }
  const char* wanted = output_.c_str();
  const Handle output = create(Slot::release_value, Slot::run, session_.get(), static_cast<void*>(nullptr),
                               names.data(), values.data(), values.size(), &wanted, std::size_t{1});

  const Handle form = create(Slot::release_tensor_type_and_shape, Slot::get_tensor_type_and_shape, output.get());
  int type = 0;
  std::size_t rank = 0;
  call(Slot::get_tensor_element_type, form.get(), &type);
  call(Slot::get_dimensions_count, form.get(), &rank);
  std::vector<std::int64_t> sizes(rank);
  call(Slot::get_dimensions, form.get(), sizes.data(), rank);
  const bool is_per_token = rank == 3 && sizes[1] == shape[1];
  if (type != kOrtFloat || (!is_per_token && rank != 2) || sizes[0] != shape[0] || sizes.back() < 1)
    throw Error(Fault::invalid, model_.string() + " is not a text encoder: its first output is not float32 states");
  float* data = nullptr;
  call(Slot::get_tensor_mutable_data, output.get(), &data);
  const auto width = static_cast<std::size_t>(sizes.back());
  return {width, {data, data + width * (is_per_token ? tokens.size() : texts)}};
}

}  // namespace tercet::agent
