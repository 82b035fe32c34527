#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace tercet::sandbox {

// Bytes that are added at the back and taken from the front. Adding invalidates views; dropping does not.
class ByteQueue {
 public:
  std::string_view view() const { return std::string_view(bytes_).substr(start_); }
  std::size_t size() const { return bytes_.size() - start_; }
  bool empty() const { return size() == 0; }

  void append(std::string_view bytes) {
    if (start_ >= size()) compact();
    bytes_.append(bytes);
  }
  void drop(std::size_t count) { start_ += count; }
  void clear() { start_ = bytes_.size(); }
  void shrink() {
    compact();
    bytes_.shrink_to_fit();
  }

 private:
  void compact() {
    bytes_.erase(0, start_);
    start_ = 0;
  }

  std::string bytes_;
  std::size_t start_ = 0;
};

}  // namespace tercet::sandbox
