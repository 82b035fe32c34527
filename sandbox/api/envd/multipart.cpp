#include "api/envd/multipart.h"

#include <algorithm>
#include <array>
#include <boost/beast/http/rfc7230.hpp>

#include "common/encoding.h"
#include "common/error.h"

namespace tercet::sandbox::envd {
namespace {

constexpr std::size_t kMaxPartHead = std::size_t{16} << 10;

std::string header_parameter(std::string_view value, std::string_view name) {
  const std::string_view parameters = value.substr(std::min(value.find(';'), value.size()));
  for (const auto& [key, text] : boost::beast::http::param_list(parameters))
    if (equal_in_any_case(key, name)) return text;
  return "";
}

}  // namespace

MultipartReader::MultipartReader(std::string_view content_type, ByteSource body) : body_(std::move(body)) {
  const std::string boundary = header_parameter(content_type, "boundary");
  if (boundary.empty()) throw Error(Fault::invalid, "the multipart Content-Type names no boundary");
  delimiter_ = "\r\n--" + boundary;
  buffer_.append("\r\n");  // The first delimiter may open the body.
}

std::optional<MultipartReader::Part> MultipartReader::next_part() {
  std::array<char, 4096> skipped;
  while (read(skipped) > 0) {
  }
  buffer_.drop(delimiter_.size());
  while (buffer_.size() < 2) read_more();
  if (buffer_.view().starts_with("--")) return std::nullopt;

  std::size_t budget = kMaxPartHead;
  if (!trim_space(take_line(budget)).empty()) throw Error(Fault::invalid, "the multipart boundary occurs in a part");
  Part part;
  for (std::string line = take_line(budget); !line.empty(); line = take_line(budget))
    if (lower_case(line).starts_with("content-disposition:"))
      part = {header_parameter(line, "name"), header_parameter(line, "filename")};
  return part;
}

std::size_t MultipartReader::read(std::span<char> into) {
  for (;; read_more()) {
    const std::string_view bytes = buffer_.view().substr(0, into.size() + delimiter_.size());
    const std::size_t at = bytes.find(delimiter_);
    if (at == std::string_view::npos && bytes.size() <= delimiter_.size()) continue;
    // Without a whole delimiter, the last bytes may be the start of one.
    const std::size_t count =
        bytes.copy(into.data(), at != std::string_view::npos ? at : bytes.size() - delimiter_.size());
    buffer_.drop(count);
    return count;
  }
}

void MultipartReader::read_more() {
  std::array<char, 65536> block;
  const std::size_t count = body_(block);
  if (count == 0) throw Error(Fault::invalid, "the multipart body ends before its last boundary");
  buffer_.append({block.data(), count});
}

std::string MultipartReader::take_line(std::size_t& budget) {
  for (;; read_more()) {
    const std::size_t size = buffer_.view().substr(0, budget).find("\r\n");
    if (size != std::string_view::npos) {
      std::string line(buffer_.view().substr(0, size));
      buffer_.drop(size + 2);
      budget -= size + 2;
      return line;
    }
    if (buffer_.size() >= budget) throw Error(Fault::invalid, "a part's headers are larger than 16 KiB");
  }
}

}  // namespace tercet::sandbox::envd
