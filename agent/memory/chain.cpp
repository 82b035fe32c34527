#include "memory/chain.h"

#include "common/sha256.h"

namespace tercet::agent {

std::string chain_start(std::string_view run) { return sha256("tercet agent log 1 " + std::string(run)); }

std::string chain_next(std::string_view previous, std::int64_t position, std::int64_t time, const Entry& entry) {
  std::string bytes;
  bytes.reserve(previous.size() + 32 + entry.kind.size() + entry.body.size());
  bytes += previous;
  for (const std::int64_t field : {position, entry.step, time, static_cast<std::int64_t>(entry.kind.size())})
    for (int shift = 56; shift >= 0; shift -= 8) bytes += static_cast<char>(field >> shift);
  bytes += entry.kind;
  bytes += entry.body;
  return sha256(bytes);
}

std::int64_t short_hash(std::string_view bytes) {
  std::uint64_t value = 0;
  for (const char byte : sha256(bytes).substr(0, 8)) value = value << 8 | static_cast<unsigned char>(byte);
  return static_cast<std::int64_t>(value >> 1);
}

}  // namespace tercet::agent
