#include <algorithm>
#include <array>
#include <charconv>
#include <set>

#include "api/envd/gzip.h"
#include "api/envd/multipart.h"
#include "api/envd/transfer.h"
#include "common/encoding.h"

namespace tercet::sandbox::envd {
namespace {

// What extended attributes can hold, less the prefix that each name gets.
constexpr std::size_t kMetadataKeyPrefix = 9;
constexpr std::size_t kMaxMetadataKey = 255 - kMetadataKeyPrefix;
constexpr std::size_t kMaxMetadata = 4096;
constexpr std::size_t kMaxUploadedFiles = 100'000;

wire::Pairs metadata_in(const HttpHeaders& headers) {
  constexpr std::string_view kPrefix = "x-metadata-";
  Labels metadata;
  std::size_t total = 0;
  for (const auto& [name, value] : headers) {
    const std::string header = lower_case(name);
    if (!header.starts_with(kPrefix) || header == kPrefix) continue;
    const std::string key = header.substr(kPrefix.size());
    if (key.size() > kMaxMetadataKey) throw Error(Fault::invalid, "a metadata key is longer than 246 bytes");
    if (!std::ranges::all_of(value, [](char letter) { return letter >= ' ' && letter <= '~'; }))
      throw Error(Fault::invalid, "the metadata value of '" + key + "' is not printable ASCII");
    if (metadata.emplace(key, value).second) total += kMetadataKeyPrefix + key.size() + value.size();
  }
  if (total > kMaxMetadata) throw Error(Fault::invalid, "a file's metadata is larger than 4096 bytes");
  return {metadata.begin(), metadata.end()};
}

std::optional<std::uint16_t> permissions_in(const HttpRequest& request) {
  const auto text = request.parameter("mode");
  if (!text) return std::nullopt;
  std::uint16_t mode = 0;
  const char* last = text->data() + text->size();
  const auto [end, error] = std::from_chars(text->data(), last, mode, 8);
  if (error != std::errc() || end != last || mode > 0777)
    throw Error(Fault::invalid, "mode must be octal, at most 777");
  return mode;
}

wire::Entry write_guest_file(GuestExchange& exchange, const wire::WriteFile& request, const ByteSource& contents) {
  // A body that is wrong from its start leaves the old file as it was.
  std::array<char, 65536> block;
  std::size_t count = contents(block);
  GuestCall call = exchange.call(request);
  for (; count > 0; count = contents(block)) exchange.write(call, {block.data(), count});
  call.finish_writing();
  auto entry = exchange.expect<wire::Entry>(call);
  // The guest must not decide how much each file adds to the answer.
  return {.path = entry.path.substr(0, 4096), .metadata = request.metadata};
}

std::vector<wire::Entry> write_parts(GuestExchange& exchange, wire::WriteFile file, const ByteSource& body) {
  MultipartReader parts(exchange.request().headers.get("Content-Type"), body);
  const auto only_path = exchange.request().parameter("path");
  std::vector<wire::Entry> written;
  std::set<std::string> paths;
  while (const auto part = parts.next_part()) {
    if (part->name != "file") continue;
    file.path = only_path.value_or(part->file_name);
    if (file.path.empty()) throw Error(Fault::invalid, "a file has no path: give it a filename, or give ?path=");
    if (!paths.insert(file.path).second)
      throw Error(Fault::invalid, "one request uploads two files to '" + file.path + "'; only the first was written");
    if (paths.size() > kMaxUploadedFiles) throw Error(Fault::invalid, "one request uploads more than 100,000 files");
    written.push_back(write_guest_file(exchange, file, [&](std::span<char> into) { return parts.read(into); }));
  }
  return written;
}

std::vector<wire::Entry> write_body(GuestExchange& exchange) {
  const HttpRequest& request = exchange.request();
  const wire::WriteFile file{exchange.caller(request.parameter("username").value_or("")),
                             request.parameter("path").value_or(""), metadata_in(request.headers),
                             permissions_in(request)};

  ByteSource body = [&](std::span<char> into) { return exchange.http().read_body(into); };
  std::optional<GzipReader> gzip;
  if (const std::string encoding = lower_case(request.headers.get("Content-Encoding")); encoding == "gzip")
    body = [&reader = gzip.emplace(body)](std::span<char> into) { return reader.read(into); };
  else if (!encoding.empty() && encoding != "identity")
    throw Error(Fault::invalid, "the Content-Encoding must be gzip or identity");

  const std::string type = lower_case(request.headers.get("Content-Type"));
  if (type.starts_with("multipart/")) return write_parts(exchange, file, body);
  if (!type.starts_with("application/octet-stream"))
    throw Error(Fault::invalid, "the Content-Type must be multipart/form-data or application/octet-stream");
  if (file.path.empty()) throw Error(Fault::invalid, "a raw upload needs ?path=");
  return {write_guest_file(exchange, file, body)};
}

// Most clients send their whole body before they read, and would see a broken connection in place of the reason.
void skip_body(HttpExchange& http) {
  const Deadline deadline = Clock::now() + std::chrono::seconds(10);
  std::array<char, 65536> block;
  while (Clock::now() < deadline && http.read_body(block) > 0) {
  }
}

}  // namespace

std::vector<wire::Entry> upload_files(GuestExchange& exchange) {
  try {
    return write_body(exchange);
  } catch (const Error&) {
    skip_body(exchange.http());
    throw;
  }
}

}  // namespace tercet::sandbox::envd
