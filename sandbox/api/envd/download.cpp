#include <algorithm>

#include "api/envd/gzip.h"
#include "api/envd/transfer.h"
#include "common/encoding.h"

namespace tercet::sandbox::envd {
namespace {

constexpr std::size_t kWholeAnswer = std::size_t{64} << 10;

struct ByteRange {
  std::int64_t first = 0;  // from the end if negative
  std::uint64_t last = UINT64_MAX;
};

// Anything but one range is ignored, as HTTP allows.
std::optional<ByteRange> range_in(const HttpHeaders& headers) {
  constexpr std::string_view kUnit = "bytes=";
  const std::string header = headers.get("Range");
  if (!header.starts_with(kUnit) || headers.find("If-Range")) return std::nullopt;
  const auto ends = split_text(std::string_view(header).substr(kUnit.size()), '-');
  if (ends.size() != 2) return std::nullopt;
  const auto first = parse_integer<std::int64_t>(ends[0]);
  const auto last = parse_integer<std::int64_t>(ends[1]);
  if (first && ends[1].empty()) return ByteRange{*first};
  if (first && last && *last >= *first) return ByteRange{*first, static_cast<std::uint64_t>(*last)};
  if (ends[0].empty() && last && *last > 0) return ByteRange{-*last};
  return std::nullopt;
}

// HTTP libraries offer gzip among others by default, and on a local network it only slows them down.
bool asks_for_gzip(const HttpHeaders& headers) {
  const std::vector<std::string> accepted = headers.tokens("Accept-Encoding");
  return accepted.size() == 1 && accepted.front() == "gzip";
}

// A file that has grown stops at the length that was announced. One that has shrunk cuts the connection.
void send_rest(GuestExchange& exchange, GuestCall& call, std::uint64_t left) {
  while (left > 0) {
    const auto piece = exchange.next_item<wire::Output>(call);
    if (!piece) break;
    const std::string_view bytes = std::string_view(piece->bytes).substr(0, left);
    exchange.http().write_body(bytes);
    left -= bytes.size();
  }
  exchange.http().end_response();
}

void send_range(GuestExchange& exchange, GuestCall& call, HttpHeaders headers, std::uint64_t size, ByteRange range) {
  const std::uint64_t first = range.first >= 0 ? range.first : size - std::min<std::uint64_t>(size, -range.first);
  if (first >= size) {
    exchange.http().respond(416, {{"Content-Range", "bytes */" + std::to_string(size)}});
    return;
  }
  const std::uint64_t last = std::min(range.last, size - 1);
  headers.add("Content-Range",
              "bytes " + std::to_string(first) + "-" + std::to_string(last) + "/" + std::to_string(size));
  exchange.http().begin_response(206, headers, last - first + 1);
  send_rest(exchange, call, last - first + 1);
}

void send_compressed(GuestExchange& exchange, GuestCall& call, HttpHeaders headers) {
  headers.add("Content-Encoding", "gzip");
  exchange.http().begin_response(200, headers);
  GzipWriter gzip;
  while (const auto piece = exchange.next_item<wire::Output>(call)) exchange.http().write_body(gzip.add(piece->bytes));
  exchange.http().write_body(gzip.finish());
  exchange.http().end_response();
}

// Files in /proc and /sys state a false size, so it is trusted only once the file has proved to be large.
void send_plain(GuestExchange& exchange, GuestCall& call, const HttpHeaders& headers, std::uint64_t size) {
  std::string start;
  while (start.size() < kWholeAnswer) {
    const auto piece = exchange.next_item<wire::Output>(call);
    if (!piece) {
      exchange.http().respond(200, headers, start);
      return;
    }
    start += piece->bytes;
  }
  const auto length = size >= start.size() ? std::optional(size) : std::nullopt;
  exchange.http().begin_response(200, headers, length);
  exchange.http().write_body(start);
  send_rest(exchange, call, length.value_or(UINT64_MAX) - start.size());
}

}  // namespace

void download_file(GuestExchange& exchange) {
  const HttpRequest& request = exchange.request();
  const std::string path = request.parameter("path").value_or("");
  const auto range = range_in(request.headers);
  GuestCall call = exchange.call(
      wire::ReadFile{exchange.caller(request.parameter("username").value_or("")), path, range ? range->first : 0});
  const std::uint64_t size = exchange.expect<wire::Entry>(call).size;

  // A browser must never run a guest's file as a page of this server.
  const HttpHeaders headers{{"Content-Type", "application/octet-stream"},
                            {"X-Content-Type-Options", "nosniff"},
                            {"Content-Disposition", "inline; filename*=utf-8''" + percent_encode(base_name(path))},
                            {"Accept-Ranges", "bytes"},
                            {"Vary", "Accept-Encoding"}};
  if (range)
    send_range(exchange, call, headers, size, *range);
  else if (asks_for_gzip(request.headers))
    send_compressed(exchange, call, headers);
  else
    send_plain(exchange, call, headers, size);
}

}  // namespace tercet::sandbox::envd
