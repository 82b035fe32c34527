#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "memory/store.h"

// What an outbox and its receiver say to each other.
namespace tercet::agent {

inline constexpr int kOutboxVersion = 1;
inline constexpr std::size_t kMaxOutboxBodyBytes = std::size_t{16} << 20;  // a larger body travels as its digest
inline constexpr std::size_t kMaxDeliveryBytes = std::size_t{64} << 20;

std::string encode_delivery(const std::string& sender, const std::vector<OutboxMessage>& messages);
std::vector<InboxMessage> decode_delivery(std::string_view text);  // Fault::invalid, with the cause

std::string encode_receipt(std::size_t received, std::size_t fresh);
// A portal or a proxy may answer 200 to anything, so only a receipt for every message counts.
bool is_receipt_for(std::string_view text, std::size_t sent);

std::string encode_inbox(const std::vector<InboxMessage>& messages);

}  // namespace tercet::agent
