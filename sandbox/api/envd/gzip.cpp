#include "api/envd/gzip.h"

#include <array>

#include "common/error.h"

namespace tercet::sandbox::envd {
namespace {

constexpr int kGzipWindow = 16 + MAX_WBITS;

}  // namespace

GzipReader::GzipReader(ByteSource compressed) : compressed_(std::move(compressed)), block_(65536) {
  if (inflateInit2(&stream_, kGzipWindow) != Z_OK) throw Error(Fault::internal, "cannot start decompressing");
}

std::size_t GzipReader::read(std::span<char> into) {
  stream_.next_out = reinterpret_cast<Bytef*>(into.data());
  stream_.avail_out = into.size();
  while (stream_.avail_out == into.size()) {
    if (stream_.avail_in == 0) {
      stream_.next_in = reinterpret_cast<Bytef*>(block_.data());
      stream_.avail_in = compressed_(block_);
    }
    if (member_ended_) {
      if (stream_.avail_in == 0) return 0;
      inflateReset(&stream_);
    }
    const int result = inflate(&stream_, Z_NO_FLUSH);
    member_ended_ = result == Z_STREAM_END;
    if (!member_ended_ && result != Z_OK)
      throw Error(Fault::invalid, std::string("the body is not valid gzip: ") +
                                      (stream_.msg != nullptr ? stream_.msg : "it ends too early"));
  }
  return into.size() - stream_.avail_out;
}

GzipWriter::GzipWriter() {
  if (deflateInit2(&stream_, Z_BEST_SPEED, Z_DEFLATED, kGzipWindow, 8, Z_DEFAULT_STRATEGY) != Z_OK)
    throw Error(Fault::internal, "cannot start compressing");
}

std::string GzipWriter::compress(std::string_view bytes, int flush) {
  stream_.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(bytes.data()));
  stream_.avail_in = bytes.size();
  std::string compressed;
  std::array<char, 16384> block;
  for (bool full = true; full; full = stream_.avail_out == 0) {
    stream_.next_out = reinterpret_cast<Bytef*>(block.data());
    stream_.avail_out = block.size();
    deflate(&stream_, flush);
    compressed.append(block.data(), block.size() - stream_.avail_out);
  }
  stream_.next_out = nullptr;
  return compressed;
}

}  // namespace tercet::sandbox::envd
