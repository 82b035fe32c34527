#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace tercet::agent {

// ONNX Runtime's shared library: $TERCET_ONNXRUNTIME, else the one in the lib folder beside this program (a bundle
// or a virtual environment), else the bare name, which leaves the search to the system's loader.
std::filesystem::path find_onnx_runtime();

// A text encoder in ONNX form. The runtime is loaded when it is first needed, so nothing is built or linked against it.
class OnnxEncoder {
 public:
  struct States {
    std::size_t width = 0;
    std::vector<float> values;  // for each text, a row for each token, or one row if the model pools them itself
  };

  OnnxEncoder(const std::filesystem::path& runtime, std::filesystem::path model);

  // `tokens` holds so many texts of equal length. Threads may call it at once; each call runs on its caller's thread.
  States encode(std::span<const std::int64_t> tokens, std::size_t texts) const;

 private:
  using Handle = std::unique_ptr<void, void (*)(void*)>;
  enum class Slot : std::uint8_t;

  template <class Result, class... Arguments>
  auto function(Slot slot) const;
  template <class... Arguments>
  void call(Slot slot, Arguments... arguments) const;
  template <class... Arguments>
  Handle create(Slot release, Slot slot, Arguments... arguments) const;
  std::string name_of(Slot slot, std::size_t index) const;

  std::filesystem::path model_;
  void* const* table_;
  Handle environment_{nullptr, nullptr};
  Handle session_{nullptr, nullptr};
  Handle memory_{nullptr, nullptr};
  std::vector<std::string> inputs_;
  std::string output_;
};

}  // namespace tercet::agent
