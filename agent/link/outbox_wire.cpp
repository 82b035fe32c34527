#include "link/outbox_wire.h"

#include <nlohmann/json.hpp>

#include "common/encoding.h"
#include "common/error.h"
#include "common/json.h"
#include "common/sha256.h"
#include "link/outbox.h"

namespace tercet::agent {
namespace {

constexpr int kMaxBodyDepth = 128;
constexpr std::size_t kMaxKeyBytes = 1024;

// One message that no receiver would take must not hold up those behind it.
Json deliverable_body(const std::string& body) {
  try {
    if (body.size() <= kMaxOutboxBodyBytes) return parse_json(body, kMaxBodyDepth);
  } catch (const Error&) {
    if (body.size() <= kMaxOutboxBodyBytes / 6) return body;
  }
  return {{"omitted_bytes", body.size()}, {"sha256", sha256_hex(body)}};
}

std::string name_in(const Json& object, const char* field) {
  const auto found = object.find(field);
  std::string name = found != object.end() && found->is_string() ? found->get<std::string>() : "";
  if (name.empty() || name.size() > kMaxKeyBytes)
    throw Error(Fault::invalid, std::string("\"") + field + "\" must be a string of 1 to 1024 bytes");
  return name;
}

int priority_in(const Json& message) {
  const std::string name = name_in(message, "priority");
  for (const Priority priority : {Priority::critical, Priority::log, Priority::metadata})
    if (name == to_string(priority)) return static_cast<int>(priority);
  throw Error(Fault::invalid, "\"priority\" must be critical, log or metadata");
}

std::string stored_time(std::int64_t microseconds) {
  return rfc3339(std::chrono::system_clock::time_point(std::chrono::microseconds(microseconds)));
}

}  // namespace

std::string encode_delivery(const std::string& sender, const std::vector<OutboxMessage>& messages) {
  Json list = Json::array();
  for (const OutboxMessage& message : messages)
    list.push_back({{"key", message.key},
                    {"priority", to_string(static_cast<Priority>(message.priority))},
                    {"body", deliverable_body(message.body)}});
  return dump_json({{"version", kOutboxVersion}, {"sender", sender}, {"messages", std::move(list)}});
}

std::vector<InboxMessage> decode_delivery(std::string_view text) {
  const Json delivery = parse_json(text, kMaxBodyDepth + 3);
  if (!delivery.contains("version") || !delivery.contains("messages") || !delivery["messages"].is_array())
    throw Error(Fault::invalid, R"(a delivery is an object with "version", "sender" and a list of "messages")");
  if (delivery["version"] != kOutboxVersion)
    throw Error(Fault::invalid, "the delivery has version " + dump_json(delivery["version"]).substr(0, 20) +
                                    ", and this receiver knows version " + std::to_string(kOutboxVersion));
  const std::string sender = name_in(delivery, "sender");
  std::vector<InboxMessage> messages;
  for (const Json& message : delivery["messages"]) {
    if (!message.contains("body")) throw Error(Fault::invalid, "a message has no \"body\"");
    messages.push_back({sender, priority_in(message), name_in(message, "key"), dump_json(message["body"])});
  }
  return messages;
}

std::string encode_receipt(std::size_t received, std::size_t fresh) {
  return dump_json({{"received", received}, {"duplicates", received - fresh}});
}

bool is_receipt_for(std::string_view text, std::size_t sent) {
  try {
    const Json receipt = parse_json(text);
    return receipt.contains("received") && receipt["received"] == sent;
  } catch (const Error&) {
    return false;
  }
}

std::string encode_inbox(const std::vector<InboxMessage>& messages) {
  Json list = Json::array();
  for (const InboxMessage& message : messages)
    list.push_back({{"number", message.number},
                    {"time", stored_time(message.time)},
                    {"sender", message.sender},
                    {"key", message.key},
                    {"priority", to_string(static_cast<Priority>(message.priority))},
                    {"body", parse_json(message.body, kMaxBodyDepth)}});
  return dump_json({{"messages", std::move(list)}});
}

}  // namespace tercet::agent
