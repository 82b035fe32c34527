#include "api/envd/connect.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "common/encoding.h"

namespace tercet::sandbox::envd {
namespace {

constexpr std::size_t kMaxRequestMessage = std::size_t{64} << 20;
constexpr std::size_t kMaxListAnswer = std::size_t{64} << 20;
constexpr std::size_t kEnvelopeHeader = 5;  // flags, and a big-endian size
constexpr char kLastEnvelope = 2;

struct RpcCode {
  const char* name;
  int status;
};

RpcCode code_of_problem(wire::Problem problem) {
  switch (problem) {
    case wire::Problem::invalid:
      return {"invalid_argument", 400};
    case wire::Problem::not_found:
      return {"not_found", 404};
    case wire::Problem::exists:
      return {"already_exists", 409};
    case wire::Problem::unknown_user:
      return {"unauthenticated", 401};
    case wire::Problem::state:
      return {"failed_precondition", 400};
    default:  // A full disk is not resource_exhausted, which the SDK reports as a rate limit.
      return {"internal", 500};
  }
}

RpcCode code_of(const std::exception& failure) {
  if (const auto* refusal = dynamic_cast<const wire::Refusal*>(&failure)) return code_of_problem(refusal->problem());
  if (dynamic_cast<const DeadlineExceeded*>(&failure) != nullptr) return {"deadline_exceeded", 504};
  const int status = as_http_error(failure, 503).status();
  if (status == 503) return {"unavailable", 503};
  if (status == 501) return {"unimplemented", 501};
  return code_of_problem(status < 500 ? wire::Problem::invalid : wire::Problem::other);
}

std::string camel_case(std::string_view name) {
  std::string camel;
  for (std::size_t at = 0; at < name.size(); ++at)
    camel += name[at] == '_' ? static_cast<char>(name[++at] - 'a' + 'A') : name[at];
  return camel;
}

[[noreturn]] void refuse_field(std::string_view name, const std::string& expected) {
  throw Error(Fault::invalid, "'" + std::string(name) + "' must be " + expected);
}

Json parse_message(std::string_view text) {
  Json message = text.empty() ? Json::object() : parse_json(text);
  if (!message.is_object()) throw Error(Fault::invalid, "a message must be a JSON object");
  return message;
}

}  // namespace

const Json* Fields::find(std::string_view snake_case_name) const {
  auto found = object_->find(camel_case(snake_case_name));
  if (found == object_->end()) found = object_->find(std::string(snake_case_name));
  return found == object_->end() || found->is_null() ? nullptr : &*found;
}

std::optional<Fields> Fields::message(std::string_view name) const {
  const Json* value = find(name);
  if (value == nullptr) return std::nullopt;
  if (!value->is_object()) refuse_field(name, "an object");
  return Fields(*value);
}

std::optional<std::string> Fields::text(std::string_view name) const {
  const Json* value = find(name);
  if (value == nullptr) return std::nullopt;
  if (!value->is_string()) refuse_field(name, "a string");
  return value->get<std::string>();
}

std::optional<bool> Fields::flag(std::string_view name) const {
  const Json* value = find(name);
  if (value == nullptr) return std::nullopt;
  if (!value->is_boolean()) refuse_field(name, "true or false");
  return value->get<bool>();
}

std::optional<std::uint32_t> Fields::number(std::string_view name, std::uint32_t most) const {
  const Json* value = find(name);
  if (value == nullptr) return std::nullopt;
  const auto number = parse_integer<std::uint32_t>(value->is_string() ? value->get<std::string>() : dump_json(*value));
  if (!number || *number > most) refuse_field(name, "a whole number from 0 to " + std::to_string(most));
  return number;
}

std::vector<std::string> Fields::texts(std::string_view name) const {
  const Json* value = find(name);
  if (value == nullptr) return {};
  if (!value->is_array() || !std::ranges::all_of(*value, &Json::is_string)) refuse_field(name, "a list of strings");
  return value->get<std::vector<std::string>>();
}

wire::Pairs Fields::text_map(std::string_view name) const {
  const Json* value = find(name);
  if (value == nullptr) return {};
  if (!value->is_object() || !std::ranges::all_of(*value, &Json::is_string)) refuse_field(name, "a map of strings");
  const auto map = value->get<Labels>();
  return {map.begin(), map.end()};
}

void Rpc::serve(HttpExchange& http, const GuestLease& guest, const Method& method) {
  const std::string expected = method.streamed ? "application/connect+json" : "application/json";
  const std::string type = http.request().headers.get("Content-Type");
  if (!equal_in_any_case(trim_space(split_text(type, ';').front()), expected))
    throw HttpError(415, "the Content-Type must be " + expected);

  Rpc rpc(http, guest, method.streamed);
  try {
    rpc.read_headers();
    Json request;
    if (!method.streamed)
      request = parse_message(http.read_whole_body(kMaxRequestMessage));
    else if (!rpc.receive(request))
      throw Error(Fault::invalid, "the request has no message");
    method.serve(rpc, Fields(request));
    if (method.streamed) rpc.send_envelope(kLastEnvelope, "{}");
  } catch (const std::exception& failure) {
    rpc.fail(failure);
  }
}

void Rpc::read_headers() {
  const HttpHeaders& headers = request().headers;
  const std::string encoding = lower_case(headers.get(streamed_ ? "Connect-Content-Encoding" : "Content-Encoding"));
  if (!encoding.empty() && encoding != "identity") throw HttpError(501, "RPC messages cannot be compressed");
  if (const auto text = headers.find("Connect-Timeout-Ms")) {
    const auto count = parse_integer<std::uint64_t>(*text);
    if (!count || text->size() > 10) throw Error(Fault::invalid, "Connect-Timeout-Ms must have 1 to 10 digits");
    timeout_ = std::chrono::milliseconds(*count);
    if (*count > 0) set_deadline(Clock::now() + timeout_);
  }
  if (const auto seconds = parse_integer<std::uint16_t>(headers.get("Keepalive-Ping-Interval"));
      seconds && *seconds > 0)
    keepalive_ = std::chrono::seconds(*seconds);
}

wire::Caller Rpc::authorized_caller() const {
  constexpr std::string_view kScheme = "basic ";
  const std::string header = request().headers.get("Authorization");
  if (!lower_case(header).starts_with(kScheme)) return caller("");
  // The SDK appends a colon and no password, so "uid:gid" gets through whole.
  const std::string credentials = base64_decode(trim_space(std::string_view(header).substr(kScheme.size())));
  return caller(credentials.substr(0, credentials.rfind(':')));
}

std::string Rpc::read_exactly(std::size_t count) {
  std::string bytes;
  std::array<char, 16384> block;
  while (bytes.size() < count) {
    const std::size_t added = http().read_body({block.data(), std::min(block.size(), count - bytes.size())});
    if (added == 0) break;
    bytes.append(block.data(), added);
  }
  return bytes;
}

bool Rpc::receive(Json& message) {
  const std::string header = read_exactly(kEnvelopeHeader);
  if (header.empty()) return false;
  if (header.size() < kEnvelopeHeader || header[0] != 0) throw Error(Fault::invalid, "an envelope is malformed");
  std::size_t size = 0;
  for (const unsigned char byte : header.substr(1)) size = size << 8 | byte;
  if (size > kMaxRequestMessage) throw Error(Fault::invalid, "a message is larger than 64 MiB");
  const std::string text = read_exactly(size);
  if (text.size() < size) throw Error(Fault::invalid, "the request ends inside a message");
  message = parse_message(text);
  return true;
}

void Rpc::send(std::string_view json) {
  if (streamed_)
    send_envelope(0, json);
  else
    http().respond_json(200, json);
}

void Rpc::send_list(std::string_view field, const std::function<std::optional<std::string>()>& next_json) {
  std::string answer = "{\"" + std::string(field) + "\":[";
  while (const auto item = next_json()) {
    answer.append(answer.ends_with('[') ? "" : ",").append(*item);
    if (answer.size() > kMaxListAnswer) throw Error(Fault::invalid, "the list is larger than 64 MiB; ask for less");
  }
  send(answer + "]}");
}

wire::Reply Rpc::next_with_keepalive(GuestCall& call, std::string_view keepalive_json) {
  for (;;) {
    if (auto reply = poll(call, Clock::now() + keepalive_)) return std::move(*reply);
    send(keepalive_json);
  }
}

void Rpc::send_envelope(char flags, std::string_view json) {
  if (http().status() == 0) http().begin_response(200, {{"Content-Type", "application/connect+json"}});
  std::string envelope(1, flags);
  for (int shift = 24; shift >= 0; shift -= 8) envelope += static_cast<char>(json.size() >> shift);
  http().write_body(envelope.append(json));
  if (flags == kLastEnvelope) http().end_response();
}

void Rpc::fail(const std::exception& failure) {
  // Cutting a stream makes every SDK version ask whether the sandbox is gone, and say so.
  if (http().status() != 0 && (!streamed_ || guest().link->closed())) return;
  const RpcCode code = code_of(failure);
  const Json error{{"code", code.name}, {"message", failure.what()}};
  if (streamed_)
    send_envelope(kLastEnvelope, dump_json({{"error", error}}));
  else
    http().respond_json(code.status, dump_json(error));
}

}  // namespace tercet::sandbox::envd
