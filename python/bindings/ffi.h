#pragma once

#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <new>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

// Calls from Python, through tvm-ffi's C interface. That interface is stable, so one binary serves all its versions.

namespace tercet::ffi {

/// Hands out a call's arguments in order. A wrong kind throws std::invalid_argument, naming the argument.
class Arguments {
 public:
  explicit Arguments(std::span<const TVMFFIAny> values) : values_(values) {}

  /// Null for None.
  const DLTensor* tensor(const char* name) {
    if (skip_none()) return nullptr;
    return TVMFFITensorGetDLTensorPtr(next(name, kTVMFFITensor, "a tensor").v_obj);
  }

  bool boolean(const char* name) { return next(name, kTVMFFIBool, "a bool").v_int64 != 0; }
  std::int64_t integer(const char* name) { return next(name, kTVMFFIInt, "an int").v_int64; }
  double precise_real(const char* name) { return next(name, kTVMFFIFloat, "a float").v_float64; }
  float real(const char* name) { return static_cast<float>(precise_real(name)); }

  std::optional<float> optional_real(const char* name) {
    return skip_none() ? std::nullopt : std::optional(real(name));
  }

  std::optional<std::int64_t> optional_integer(const char* name) {
    return skip_none() ? std::nullopt : std::optional(integer(name));
  }

 private:
  bool skip_none() {
    const bool is_none = position_ < values_.size() && values_[position_].type_index == kTVMFFINone;
    if (is_none) ++position_;
    return is_none;
  }

  const TVMFFIAny& next(const char* name, TVMFFITypeIndex type, const char* description) {
    if (position_ == values_.size() || values_[position_].type_index != type) {
      throw std::invalid_argument(std::string(name) + " must be " + description);
    }
    return values_[position_++];
  }

  std::span<const TVMFFIAny> values_;
  std::size_t position_ = 0;
};

struct ReleaseObject {
  void operator()(void* object) const { TVMFFIObjectDecRef(object); }
};
using OwnedObject = std::unique_ptr<void, ReleaseObject>;

/// A tensor of bytes from PyTorch's allocator. Null if that has no room, or if this PyTorch does not lend it.
inline OwnedObject try_to_allocate(std::size_t bytes, DLDevice device) {
  auto size = static_cast<std::int64_t>(bytes);
  DLTensor prototype{.data = nullptr,
                     .device = device,
                     .ndim = 1,
                     .dtype = {.code = kDLUInt, .bits = 8, .lanes = 1},
                     .shape = &size,
                     .strides = nullptr,
                     .byte_offset = 0};
  TVMFFIObjectHandle handle = nullptr;
  if (TVMFFIEnvTensorAlloc(&prototype, &handle) == 0) return OwnedObject(handle);
  TVMFFIErrorMoveFromRaised(&handle);
  const OwnedObject error(handle);
  return nullptr;
}

inline void store(std::size_t value, TVMFFIAny* result) {
  result->type_index = kTVMFFIInt;
  result->v_int64 = static_cast<std::int64_t>(value);
}

inline void store(std::string_view text, TVMFFIAny* result) {
  const TVMFFIByteArray bytes{.data = text.data(), .size = text.size()};
  if (TVMFFIStringFromByteArray(&bytes, result) != 0) throw std::bad_alloc();
}

/// Takes over the tensor.
inline void store(DLManagedTensor* tensor, TVMFFIAny* result) {
  TVMFFIObjectHandle handle = nullptr;
  if (TVMFFITensorFromDLPack(tensor, 0, 0, &handle) != 0) {
    tensor->deleter(tensor);
    throw std::bad_alloc();
  }
  result->type_index = kTVMFFITensor;
  result->v_obj = static_cast<TVMFFIObject*>(handle);
}

/// Runs `function`, and turns what it throws into a Python exception.
template <typename Result>
int call(Result (*function)(Arguments&), const TVMFFIAny* values, std::int32_t count, TVMFFIAny* result) noexcept {
  try {
    Arguments arguments({values, static_cast<std::size_t>(count)});
    if constexpr (std::is_void_v<Result>) {
      function(arguments);
    } else {
      store(function(arguments), result);
    }
    return 0;
  } catch (const std::invalid_argument& error) {
    TVMFFIErrorSetRaisedFromCStr("ValueError", error.what());
  } catch (const std::exception& error) {
    TVMFFIErrorSetRaisedFromCStr("RuntimeError", error.what());
  }
  return -1;
}

}  // namespace tercet::ffi

/// Makes `Result name(Arguments&)` callable from Python.
#define TERCET_FFI_EXPORT(name)                                                                                   \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void* /*self*/, const TVMFFIAny* values, std::int32_t count, \
                                                     TVMFFIAny* result) {                                         \
    return ::tercet::ffi::call(name, values, count, result);                                                      \
  }
