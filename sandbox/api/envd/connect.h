#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "api/envd/guest_exchange.h"
#include "common/json.h"

// The Connect RPC protocol, with messages in Protobuf's JSON form.
namespace tercet::sandbox::envd {

// A request's message. A field may have either of Protobuf's spellings, and null is absent. A wrong type is refused.
class Fields {
 public:
  explicit Fields(const Json& object) : object_(&object) {}

  const Json* find(std::string_view snake_case_name) const;
  std::optional<Fields> message(std::string_view name) const;
  std::optional<std::string> text(std::string_view name) const;
  std::optional<bool> flag(std::string_view name) const;
  std::optional<std::uint32_t> number(std::string_view name, std::uint32_t most = UINT32_MAX) const;
  std::vector<std::string> texts(std::string_view name) const;
  wire::Pairs text_map(std::string_view name) const;

 private:
  const Json* object_;
};

// One call. A streamed request or answer is a series of envelopes; any other is a plain body.
class Rpc : public GuestExchange {
 public:
  struct Method {
    std::string_view name;
    bool streamed;
    void (*serve)(Rpc& rpc, const Fields& request);
  };

  // Answers the request, whatever goes wrong.
  static void serve(HttpExchange& http, const GuestLease& guest, const Method& method);

  wire::Caller authorized_caller() const;
  std::chrono::milliseconds timeout() const { return timeout_; }  // 0: none

  bool receive(Json& message);  // a streamed request's next; false at its end
  void send(std::string_view json);
  // Answers {"FIELD": [...]} with the items, which a guest supplies, until there are none.
  void send_list(std::string_view field, const std::function<std::optional<std::string>()>& next_json);
  // The guest's next reply. While there is none, this sends the keep-alive as often as the client asked.
  wire::Reply next_with_keepalive(GuestCall& call, std::string_view keepalive_json);

 private:
  Rpc(HttpExchange& http, const GuestLease& guest, bool streamed) : GuestExchange(http, guest), streamed_(streamed) {}

  void read_headers();
  std::string read_exactly(std::size_t count);
  void send_envelope(char flags, std::string_view json);
  void fail(const std::exception& failure);

  bool streamed_;
  std::chrono::milliseconds timeout_{0};
  std::chrono::seconds keepalive_{90};
};

std::span<const Rpc::Method> process_methods();
std::span<const Rpc::Method> filesystem_methods();

}  // namespace tercet::sandbox::envd
