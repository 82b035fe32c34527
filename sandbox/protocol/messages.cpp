#include "protocol/messages.h"

#include "protocol/codec.h"

namespace tercet::sandbox::wire {
namespace {

Fault fault_of(Problem problem) {
  if (problem == Problem::not_found) return Fault::not_found;
  if (problem == Problem::exists || problem == Problem::state) return Fault::conflict;
  if (problem == Problem::invalid || problem == Problem::unknown_user) return Fault::invalid;
  return Fault::unavailable;
}

std::string with_size(const std::string& body) {
  if (body.size() > kMaxMessageSize) throw Error(Fault::invalid, "a message to or from a guest exceeds 4 MiB");
  return encode(body);
}

}  // namespace

Refusal::Refusal(Problem problem, const std::string& message) : Error(fault_of(problem), message), problem_(problem) {}

std::string pack_request(const Request& request) { return with_size(encode(request)); }
std::string pack_reply(const Reply& reply) { return with_size(encode(reply)); }
std::string pack_placement(const Placement& placement) { return with_size(encode(placement)); }

std::string pack_output_header(Source source, std::size_t size) {
  constexpr std::uint8_t kKind = 2;
  static_assert(std::is_same_v<std::variant_alternative_t<kKind, Reply>, Output>);
  const std::string start = encode(kKind, source, static_cast<std::uint32_t>(size));
  return encode(static_cast<std::uint32_t>(start.size() + size)) + start;
}

std::size_t missing_bytes(std::string_view start) {
  if (start.size() < kSizePrefix) return kSizePrefix - start.size();
  const auto size = decode<std::uint32_t>(start);
  if (size > kMaxMessageSize) throw Violation("it exceeds 4 MiB");
  return kSizePrefix + size - start.size();
}

Request unpack_request(std::string_view message) { return decode<Request>(message.substr(kSizePrefix)); }
Reply unpack_reply(std::string_view message) { return decode<Reply>(message.substr(kSizePrefix)); }
Placement unpack_placement(std::string_view message) { return decode<Placement>(message.substr(kSizePrefix)); }

}  // namespace tercet::sandbox::wire
