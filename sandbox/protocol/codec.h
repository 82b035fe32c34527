#pragma once

#include <bit>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "common/error.h"

// The link's binary encoding. Numbers are little-endian, a string or list follows its 32-bit length, an optional value
// follows a flag, and a variant its index. A struct lists its members in `static auto fields(auto& self)`.
namespace tercet::sandbox::wire {

static_assert(std::endian::native == std::endian::little, "numbers are copied as they lie in memory");

inline constexpr std::uint32_t kMaxListLength = 1 << 16;

// The peer broke the protocol.
class Violation : public Error {
 public:
  explicit Violation(const std::string& what) : Error(Fault::unavailable, "malformed guest message: " + what) {}
};

class Encoder {
 public:
  template <class Value>
  void put(const Value& value) {
    if constexpr (std::is_integral_v<Value> || std::is_enum_v<Value>) {
      bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
    } else if constexpr (!std::is_empty_v<Value>) {
      std::apply([&](const auto&... field) { (put(field), ...); }, Value::fields(value));
    }
  }
  void put(const std::string& text) {
    put(static_cast<std::uint32_t>(text.size()));
    bytes_.append(text);
  }
  template <class First, class Second>
  void put(const std::pair<First, Second>& pair) {
    put(pair.first);
    put(pair.second);
  }
  template <class Item>
  void put(const std::vector<Item>& items) {
    if (items.size() > kMaxListLength) throw Error(Fault::invalid, "a list has more than 65,536 items");
    put(static_cast<std::uint32_t>(items.size()));
    for (const Item& item : items) put(item);
  }
  template <class Value>
  void put(const std::optional<Value>& value) {
    put(value.has_value());
    if (value) put(*value);
  }
  template <class... Kinds>
  void put(const std::variant<Kinds...>& value) {
    put(static_cast<std::uint8_t>(value.index()));
    std::visit([&](const auto& held) { put(held); }, value);
  }

  std::string take() { return std::move(bytes_); }

 private:
  std::string bytes_;
};

// Throws Violation, and never allocates for bytes that are not there. An enum needs a function `last_of`.
class Decoder {
 public:
  explicit Decoder(std::string_view bytes) : rest_(bytes) {}

  template <class Value>
  void get(Value& value) {
    if constexpr (std::is_enum_v<Value>) {
      value = static_cast<Value>(choice(static_cast<std::size_t>(last_of(value)) + 1));
    } else if constexpr (std::is_integral_v<Value>) {
      take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    } else if constexpr (!std::is_empty_v<Value>) {
      std::apply([&](auto&... field) { (get(field), ...); }, Value::fields(value));
    }
  }
  void get(bool& flag) { flag = choice(2) == 1; }
  void get(std::string& text) { text = take(length()); }
  template <class First, class Second>
  void get(std::pair<First, Second>& pair) {
    get(pair.first);
    get(pair.second);
  }
  template <class Item>
  void get(std::vector<Item>& items) {
    const std::uint32_t count = length();
    if (count > kMaxListLength) throw Violation("a list has more than 65,536 items");
    for (std::uint32_t index = 0; index < count; ++index) get(items.emplace_back());
  }
  template <class Value>
  void get(std::optional<Value>& value) {
    if (choice(2) == 1) get(value.emplace());
  }
  template <class... Kinds>
  void get(std::variant<Kinds...>& value) {
    const std::size_t chosen = choice(sizeof...(Kinds));
    std::size_t index = 0;
    ((index++ == chosen ? get(value.template emplace<Kinds>()) : void()), ...);
  }

 private:
  std::string_view take(std::size_t count) {
    if (count > rest_.size()) throw Violation("it ends too early");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }
  std::uint32_t length() {
    std::uint32_t count = 0;
    get(count);
    return count;
  }
  std::uint8_t choice(std::size_t choices) {
    const auto chosen = static_cast<std::uint8_t>(take(1).front());
    if (chosen >= choices) throw Violation("unknown kind " + std::to_string(chosen));
    return chosen;
  }

  std::string_view rest_;
};

template <class... Values>
std::string encode(const Values&... values) {
  Encoder encoder;
  (encoder.put(values), ...);
  return encoder.take();
}

// Ignores bytes after the value, so that a later version may add fields at the end.
template <class Value>
Value decode(std::string_view bytes) {
  Value value{};
  Decoder(bytes).get(value);
  return value;
}

}  // namespace tercet::sandbox::wire
