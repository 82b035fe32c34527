#pragma once

#include <zlib.h>

#include <string>
#include <string_view>
#include <vector>

#include "api/envd/byte_source.h"

namespace tercet::sandbox::envd {

// Takes one or more gzip members. Damaged or cut input is Fault::invalid.
class GzipReader {
 public:
  explicit GzipReader(ByteSource compressed);
  GzipReader(const GzipReader&) = delete;
  GzipReader& operator=(const GzipReader&) = delete;
  ~GzipReader() { inflateEnd(&stream_); }

  std::size_t read(std::span<char> into);

 private:
  ByteSource compressed_;
  std::vector<char> block_;
  z_stream stream_{};
  bool member_ended_ = false;
};

class GzipWriter {
 public:
  GzipWriter();
  GzipWriter(const GzipWriter&) = delete;
  GzipWriter& operator=(const GzipWriter&) = delete;
  ~GzipWriter() { deflateEnd(&stream_); }

  std::string add(std::string_view bytes) { return compress(bytes, Z_NO_FLUSH); }
  std::string finish() { return compress({}, Z_FINISH); }

 private:
  std::string compress(std::string_view bytes, int flush);

  z_stream stream_{};
};

}  // namespace tercet::sandbox::envd
