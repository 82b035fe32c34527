#include "link/outbox.h"

#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <array>

#include "link/outbox_wire.h"

namespace tercet::agent {
namespace {

// The rows name no URL, so a backlog follows the configuration to a new receiver.
constexpr const char* kDestination = "outbox";
constexpr const char* kReceiverRole = "the outbox's receiver";
// Batches are small, so that a critical message never waits long behind one.
constexpr std::size_t kBatchMessages = 256;
constexpr std::size_t kLargestBatchBytes = std::size_t{256} << 10;
constexpr std::size_t kSmallestBatchBytes = std::size_t{4} << 10;
constexpr std::size_t kSlowestBytesPerSecond = 4096;

std::string delivery_url(const OutboxConfig& config, const NetworkPolicy& network) {
  network.boundary.require(kReceiverRole, config.url);
  const Url url(config.url);
  return url.path == "/" ? url.resolve("/outbox").text : url.text;
}

}  // namespace

std::string_view to_string(Priority priority) {
  constexpr std::array<std::string_view, 3> kNames{"critical", "log", "metadata"};
  return kNames.at(static_cast<std::size_t>(priority));
}

OutboxMessage outbox_message(Priority priority, std::string key, std::string body) {
  return {kDestination, static_cast<int>(priority), std::move(key), std::move(body)};
}

OutboxSender::OutboxSender(const OutboxConfig& config, const NetworkPolicy& network, Links& links, Store& store)
    : url_(delivery_url(config, network)),
      headers_(bearer_from(config.api_key_env, kReceiverRole)),
      http_(network, kReceiverRole),
      links_(links),
      store_(store),
      turn_(open_file(store.folder() / "outbox.lock", O_RDWR | O_CREAT)),
      batch_bytes_(kLargestBatchBytes),
      thread_([this](const std::stop_token& stop) { keep_sending(stop); }) {}

void OutboxSender::wake() {
  const std::scoped_lock lock(mutex_);
  woken_ = true;
  changed_.notify_all();
}

bool OutboxSender::flush(Deadline deadline) {
  while (!store_.outbox(kDestination, 1).empty()) {
    if (std::max(Clock::now(), links_.next_attempt(kOutboxLink)) >= deadline) return false;
    wake();
    std::this_thread::sleep_for(std::chrono::milliseconds(5));  // the sender may be in another process
  }
  return true;
}

void OutboxSender::keep_sending(const std::stop_token& stop) {
  while (links_.wait_until_due(kOutboxLink, kNoDeadline, stop)) {
    bool busy = false;
    if (flock(turn_.get(), LOCK_EX | LOCK_NB) == 0) {
      try {
        busy = send_batch(stop);
      } catch (const std::exception& failure) {
        if (!stop.stop_requested()) links_.failed(kOutboxLink, failure.what());
        batch_bytes_ = std::max(batch_bytes_ / 2, kSmallestBatchBytes);
        busy = true;
      }
      flock(turn_.get(), LOCK_UN);
    }
    std::unique_lock lock(mutex_);
    if (!busy) changed_.wait_for(lock, stop, std::chrono::seconds(1), [this] { return woken_; });
    woken_ = false;
  }
}

// Each batch is the head of the queue as it stands, and rows go only once they are receipted. So a retry, or a copy
// that arrives late, can never put a message before an earlier one of its priority.
bool OutboxSender::send_batch(const std::stop_token& stop) {
  const std::vector<OutboxMessage> messages = store_.outbox(kDestination, kBatchMessages, batch_bytes_);
  // An idle link that is not online is probed with empty deliveries, so that its state does not go stale.
  if (messages.empty() && links_.state(kOutboxLink) == LinkState::online) return false;
  HttpCall call{.method = "POST",
                .url = url_,
                .headers = headers_,
                .body = encode_delivery(store_.id(), messages),
                .connect_timeout = std::chrono::seconds(3),
                .max_reply_bytes = std::size_t{1} << 20,
                .cancelled = [&stop] { return stop.stop_requested(); }};
  call.headers.add("Content-Type", "application/json");
  call.timeout = std::chrono::seconds(10 + call.body.size() / kSlowestBytesPerSecond);
  const HttpReply reply = http_.send(call);
  if (!reply.ok() || !is_receipt_for(reply.body, messages.size()))
    throw Error(Fault::unavailable, std::string(kReceiverRole) + " gave no receipt: " + reply.summary());

  std::vector<std::int64_t> numbers(messages.size());
  std::ranges::transform(messages, numbers.begin(), &OutboxMessage::number);
  if (!numbers.empty()) store_.remove_sent(numbers);
  links_.succeeded(kOutboxLink);
  batch_bytes_ = std::min(batch_bytes_ * 2, kLargestBatchBytes);
  return !messages.empty();
}

}  // namespace tercet::agent
