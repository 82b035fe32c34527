#include "link/receiver.h"

#include <algorithm>

#include "common/text.h"
#include "link/outbox_wire.h"

namespace tercet::agent {
namespace {

constexpr std::int64_t kMaxInboxPage = 1000;

std::int64_t count_parameter(const HttpRequest& request, const std::string& name, std::int64_t otherwise) {
  const auto text = request.parameter(name);
  const std::int64_t count = text ? parse_integer<std::int64_t>(*text).value_or(-1) : otherwise;
  if (count < 0) throw HttpError(400, name + " must be a whole number");
  return count;
}

}  // namespace

void receive_delivery(Store& store, HttpExchange& exchange) {
  const std::vector<InboxMessage> messages = decode_delivery(exchange.read_whole_body(kMaxDeliveryBytes));
  exchange.respond_json(200, encode_receipt(messages.size(), messages.empty() ? 0 : store.receive(messages)));
}

void list_inbox(const Store& store, HttpExchange& exchange) {
  const std::int64_t after = count_parameter(exchange.request(), "after", 0);
  const std::int64_t limit = std::min(count_parameter(exchange.request(), "limit", 100), kMaxInboxPage);
  exchange.respond_json(200, encode_inbox(store.inbox(after, limit)));
}

}  // namespace tercet::agent
