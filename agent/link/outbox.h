#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>

#include "link/http_client.h"
#include "link/links.h"
#include "loop/config.h"
#include "memory/store.h"

namespace tercet::agent {

inline constexpr const char* kOutboxLink = "outbox";

enum class Priority : std::uint8_t { critical, log, metadata };

std::string_view to_string(Priority priority);

// A row for Batch::outbox. `key` must be the same each time that the same fact is written; `body` is JSON.
OutboxMessage outbox_message(Priority priority, std::string key, std::string body);

// Sends the store's outbox from a thread of its own. Of the processes that share a store, one sends at a time.
class OutboxSender {
 public:
  OutboxSender(const OutboxConfig& config, const NetworkPolicy& network, Links& links, Store& store);

  void wake();                    // after a commit with new rows; without it they wait up to a second
  bool flush(Deadline deadline);  // whether the outbox is empty by then

 private:
  void keep_sending(const std::stop_token& stop);
  bool send_batch(const std::stop_token& stop);

  std::string url_;
  HttpHeaders headers_;
  HttpClient http_;
  Links& links_;
  Store& store_;
  Fd turn_;
  std::size_t batch_bytes_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  bool woken_ = false;
  std::jthread thread_;
};

}  // namespace tercet::agent
