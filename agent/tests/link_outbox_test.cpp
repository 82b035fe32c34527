#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <random>

#include "common/scratch_folder.h"
#include "common/tests/expect_fault.h"
#include "link/outbox.h"
#include "link/outbox_wire.h"
#include "link/receiver.h"
#include "tests/mock_server.h"

namespace tercet::agent {
namespace {

class Outbox : public testing::Test {
 protected:
  bool drain(const std::string& url, std::chrono::milliseconds patience = std::chrono::minutes(2)) {
    return OutboxSender({.url = url}, {}, links, device).flush(Clock::now() + patience);
  }

  ScratchFolder folder{std::filesystem::temp_directory_path()};
  Store device{folder.path / "device"};
  Store site{folder.path / "site"};
  Links links{{.first_backoff = Milliseconds(1), .longest_backoff = Milliseconds(4)}, device};
};

TEST_F(Outbox, ArrivesOnceAndInOrderThroughEveryKindOfFailure) {
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed)
  std::vector<OutboxMessage> messages;
  messages.reserve(600);
  for (int number = 0; number < 600; ++number)
    messages.push_back(outbox_message(static_cast<Priority>(random() % 3), std::to_string(number),
                                      '"' + std::string(random() % 4000, 'x') + '"'));
  device.enqueue(messages);
  std::atomic<int> deliveries = 0;
  const MockServer receiver([&](HttpExchange& exchange) {
    const int turn = deliveries++ % 6;
    if (turn == 0) exchange.respond(503, {});
    if (turn == 1) exchange.respond(200, {}, "<html>Sign in to the guest network</html>");
    if (turn == 2) site.receive(decode_delivery(exchange.read_whole_body(kMaxDeliveryBytes)));  // no receipt
    if (turn > 2) receive_delivery(site, exchange);
  });
  ASSERT_TRUE(drain(receiver.url));

  std::ranges::stable_sort(messages, {}, &OutboxMessage::priority);
  const std::vector<InboxMessage> inbox = site.inbox(0, 1000);
  EXPECT_TRUE(std::ranges::equal(inbox, messages, [&](const InboxMessage& got, const OutboxMessage& sent) {
    return got.key == sent.key && got.body == sent.body && got.priority == sent.priority && got.sender == device.id();
  }));
  EXPECT_GT(deliveries, 12);
}

TEST_F(Outbox, PutsANewCriticalMessageBeforeABacklog) {
  for (const char* key : {"log 1", "log 2", "log 3"})
    device.enqueue({outbox_message(Priority::log, key, '"' + std::string(200'000, 'x') + '"')});
  const MockServer receiver([&](HttpExchange& exchange) {
    if (site.inbox(0, 1).empty()) device.enqueue({outbox_message(Priority::critical, "alarm", "{}")});
    receive_delivery(site, exchange);
  });
  ASSERT_TRUE(drain(receiver.url));
  EXPECT_EQ(site.inbox(0, 10).at(1).key, "alarm");
}

TEST_F(Outbox, IsNotBlockedByAMessageThatNoReceiverWouldTake) {
  device.enqueue({outbox_message(Priority::log, "huge", std::string(kMaxOutboxBodyBytes + 1, '1')),
                  outbox_message(Priority::log, "not JSON", "\xFF{"), outbox_message(Priority::log, "last", "1")});
  const MockServer receiver([&](HttpExchange& exchange) { receive_delivery(site, exchange); });
  ASSERT_TRUE(drain(receiver.url));
  const std::vector<InboxMessage> inbox = site.inbox(0, 10);
  ASSERT_EQ(inbox.size(), 3);
  EXPECT_TRUE(inbox[0].body.starts_with(R"({"omitted_bytes":16777217,"sha256":)"));
}

TEST_F(Outbox, KeepsWhatWasRefusedAndSaysWhy) {
  device.enqueue({outbox_message(Priority::critical, "alarm", "{}")});
  const MockServer receiver([](HttpExchange& exchange) { exchange.respond(401, {}, "wrong key"); });
  while (links.cause(kOutboxLink).empty()) ASSERT_FALSE(drain(receiver.url, std::chrono::milliseconds(100)));
  EXPECT_TRUE(links.cause(kOutboxLink).ends_with("HTTP 401: wrong key"));
  EXPECT_EQ(device.outbox_depths().at(0).messages, 1);
}

TEST(OutboxWire, ReadsVersionOneAndRefusesANewerOneByName) {
  const auto messages = decode_delivery(
      R"({"version":1,"sender":"a","messages":[{"key":"k","priority":"metadata","body":{"n":1},"later":0}]})");
  ASSERT_EQ(messages.size(), 1);
  EXPECT_EQ(messages[0].priority, 2);
  EXPECT_EQ(messages[0].body, R"({"n":1})");
  for (const auto& [text, words] : std::vector<std::pair<std::string, std::string>>{
           {R"({"version":2,"messages":[]})", "version 2"},
           {"[]", "is an object"},
           {R"({"version":1,"messages":[]})", "\"sender\""},
           {R"({"version":1,"sender":"a","messages":[3]})", "no \"body\""},
           {R"({"version":1,"sender":"a","messages":[{"key":"k","priority":"soon","body":1}]})", "critical, log or"},
           {std::string(100'000, '['), "nested"}})
    expect_fault(Fault::invalid, words, [&delivery = text] { decode_delivery(delivery); });
}

}  // namespace
}  // namespace tercet::agent
