#include "common/http_wire.h"

#include <algorithm>
#include <boost/beast/core/buffers_to_string.hpp>
#include <boost/beast/http/basic_parser.hpp>
#include <boost/beast/http/chunk_encode.hpp>
#include <boost/beast/http/fields.hpp>
#include <boost/beast/http/message.hpp>
#include <cstring>
#include <limits>
#include <variant>

namespace tercet {

namespace beast = boost::beast;

// Collects the head, and copies the body's bytes to wherever the caller wants them next.
template <bool kRequest>
// NOLINTNEXTLINE(misc-use-internal-linkage): HttpReader::State, which has linkage, holds one
class HttpMessageParser : public beast::http::basic_parser<kRequest> {
 public:
  HttpMessageParser() {
    this->header_limit(kMaxHeadBytes);
    this->body_limit(std::numeric_limits<std::uint64_t>::max());
  }

  HttpHead head;
  std::span<char> room;

 protected:
  using Text = beast::string_view;
  using Failure = beast::error_code;

  void on_request_impl(beast::http::verb /*verb*/, Text method, Text target, int version, Failure& /*no*/) override {
    head.method = method;
    head.target = target;
    head.version = version;
  }
  void on_response_impl(int status, Text /*reason*/, int version, Failure& /*no*/) override {
    head.status = status;
    head.version = version;
  }
  void on_field_impl(beast::http::field /*field*/, Text name, Text value, Failure& /*no*/) override {
    if (!this->is_header_done()) head.headers.add(name, value);  // trailers are dropped
  }
  std::size_t on_body_impl(Text bytes, Failure& /*no*/) override {
    const std::size_t count = std::min(bytes.size(), room.size());
    std::copy_n(bytes.data(), count, room.data());
    room = room.subspan(count);
    return count;
  }
  std::size_t on_chunk_body_impl(std::uint64_t /*left*/, Text bytes, Failure& failure) override {
    return on_body_impl(bytes, failure);
  }
  void on_header_impl(Failure& /*no*/) override {}
  void on_body_init_impl(const boost::optional<std::uint64_t>& /*length*/, Failure& /*no*/) override {}
  void on_chunk_header_impl(std::uint64_t /*size*/, Text /*extensions*/, Failure& /*no*/) override {}
  void on_finish_impl(Failure& /*no*/) override {}
};

namespace {

HttpError head_too_large() {
  return {431, "an HTTP head is larger than " + std::to_string(kMaxHeadBytes >> 10) + " KiB"};
}

beast::http::fields to_beast_fields(const HttpHeaders& headers) {
  beast::http::fields fields;
  for (auto [name, value] : headers) {
    std::ranges::replace_if(value, [](unsigned char letter) { return letter < ' ' && letter != '\t'; }, ' ');
    fields.insert(name, value);
  }
  return fields;
}

}  // namespace

struct HttpReader::State {
  Source source;
  std::vector<char> buffer = std::vector<char>(kMaxHeadBytes);
  std::size_t begin = 0;
  std::size_t end = 0;
  std::variant<HttpMessageParser<true>, HttpMessageParser<false>> current;

  bool fill() {
    std::memmove(buffer.data(), buffer.data() + begin, end - begin);
    end -= std::exchange(begin, 0);
    if (end == buffer.size()) throw head_too_large();
    const std::size_t count = source(std::span(buffer).subspan(end));
    end += count;
    return count > 0;
  }

  // Gives the parser what has arrived, and waits for more if that is not enough. Returns how much it took.
  template <class Parser>
  std::size_t advance(Parser& parser) {
    beast::error_code failure = beast::http::error::need_more;
    const std::size_t taken = begin == end ? 0 : parser.put(boost::asio::buffer(&buffer[begin], end - begin), failure);
    begin += taken;
    if (failure == beast::http::error::need_more) {
      if (fill()) return taken;
      if (!parser.is_header_done()) throw HttpError(400, "the HTTP message ends within its head");
      parser.put_eof(failure);
    }
    if (failure == beast::http::error::header_limit) throw head_too_large();
    if (failure) throw HttpError(400, "malformed HTTP: " + failure.message());
    return taken;
  }

  template <class Parser>
  HttpHead read_head(Parser& parser) {
    for (std::size_t size = 0; !parser.is_header_done();) {
      size += advance(parser);
      if (size > kMaxHeadBytes) throw head_too_large();
    }
    HttpHead head = std::move(parser.head);
    // Two parties that disagree on where a body ends would disagree on where the next message starts.
    if (head.headers.find("Transfer-Encoding") &&
        (head.headers.tokens("Transfer-Encoding") != std::vector<std::string>{"chunked"} || !parser.chunked()))
      throw HttpError(400, "the only Transfer-Encoding understood is chunked");
    if (const auto length = parser.content_length())
      head.body_length = *length;
    else if (parser.is_done() && head.status == 0)
      head.body_length = 0;
    head.keep_alive = parser.keep_alive();
    return head;
  }
};

HttpReader::HttpReader(Source source) : state_(std::make_unique<State>()) { state_->source = std::move(source); }

HttpReader::~HttpReader() = default;

bool HttpReader::has_unread() const { return state_->begin != state_->end; }

bool HttpReader::await_message() { return has_unread() || state_->fill(); }

HttpHead HttpReader::read_request() { return state_->read_head(state_->current.emplace<HttpMessageParser<true>>()); }

HttpHead HttpReader::read_response(bool answers_head_request) {
  auto& parser = state_->current.emplace<HttpMessageParser<false>>();
  parser.skip(answers_head_request);
  return state_->read_head(parser);
}

std::size_t HttpReader::read_body(std::span<char> into) {
  return std::visit(
      [&](auto& parser) {
        parser.room = into;
        while (!into.empty() && !parser.is_done() && parser.room.size() == into.size()) state_->advance(parser);
        return into.size() - parser.room.size();
      },
      state_->current);
}

bool HttpReader::body_done() const {
  return std::visit([](const auto& parser) { return parser.is_done(); }, state_->current);
}

std::string HttpReader::take_unread() {
  const std::size_t begin = std::exchange(state_->begin, state_->end);
  return {state_->buffer.data() + begin, state_->end - begin};
}

std::string format_request_head(std::string_view method, std::string_view target, const HttpHeaders& headers) {
  beast::http::request_header<> head(to_beast_fields(headers));
  head.method_string(method);
  head.target(target);
  return beast::buffers_to_string(beast::http::fields::writer(head, 11, head.method()).get());
}

std::string format_response_head(int status, const HttpHeaders& headers) {
  const beast::http::fields fields = to_beast_fields(headers);
  return beast::buffers_to_string(beast::http::fields::writer(fields, 11, static_cast<unsigned>(status)).get());
}

std::string format_chunk(std::string_view bytes) {
  if (bytes.empty()) return beast::buffers_to_string(beast::http::make_chunk_last());
  return beast::buffers_to_string(beast::http::make_chunk(boost::asio::buffer(bytes.data(), bytes.size())));
}

}  // namespace tercet
