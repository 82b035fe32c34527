#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "api/envd/byte_source.h"
#include "protocol/byte_queue.h"

namespace tercet::sandbox::envd {

// Splits a multipart/form-data body as it arrives, so that files may be of any size. Bad input is Fault::invalid.
class MultipartReader {
 public:
  struct Part {
    std::string name;
    std::string file_name;  // whole: E2B's clients put the path here
  };

  MultipartReader(std::string_view content_type, ByteSource body);

  std::optional<Part> next_part();  // skips what is left of the last one
  std::size_t read(std::span<char> into);

 private:
  void read_more();
  std::string take_line(std::size_t& budget);

  ByteSource body_;
  std::string delimiter_;
  ByteQueue buffer_;
};

}  // namespace tercet::sandbox::envd
