// The store's outbox and inbox.
#include "memory/chain.h"
#include "memory/store_state.h"

namespace tercet::agent {
namespace {

template <class Message>
std::int64_t checksum_of(std::string_view peer, const Message& message) {
  return short_hash(std::string(peer) + '\0' + std::to_string(message.priority) + '\0' + message.key + '\0' +
                    message.body);
}

// From the columns peer, priority, key, body, number, time and checksum.
template <class Message>
Message read_message(const Sqlite& database, const SqlRows& row) {
  Message message{row.text(0),   static_cast<int>(row.integer(1)), row.text(2), row.text(3), row.integer(4),
                  row.integer(5)};
  if (checksum_of(row.bytes(0), message) != row.integer(6))
    database.throw_damaged("message " + std::to_string(message.number) + " does not match its checksum");
  return message;
}

}  // namespace

void Store::State::add_to_outbox(const std::vector<OutboxMessage>& messages) {
  for (const OutboxMessage& message : messages)
    database.execute("INSERT INTO outbox VALUES (NULL, ?, ?, ?, ?, ?, ?)", message.destination, message.priority,
                     now_in_microseconds(), checksum_of(message.destination, message), message.key, Blob{message.body});
}

void Store::enqueue(const std::vector<OutboxMessage>& messages) {
  const std::scoped_lock lock(state_->mutex);
  state_->transaction(Sync::now, [&] { state_->add_to_outbox(messages); });
}

std::vector<OutboxMessage> Store::outbox(std::string_view destination, std::size_t max_messages,
                                         std::size_t max_bytes) const {
  const std::scoped_lock lock(state_->mutex);
  SqlRows rows = state_->database.query(
      "SELECT destination, priority, key, body, number, time, checksum FROM outbox WHERE destination = ? "
      "ORDER BY priority, number",
      destination);
  std::vector<OutboxMessage> messages;
  std::size_t bytes = 0;
  while (messages.size() < max_messages && rows.next()) {
    bytes += rows.bytes(3).size();
    if (bytes > max_bytes && !messages.empty()) break;
    messages.push_back(read_message<OutboxMessage>(state_->database, rows));
  }
  return messages;
}

void Store::remove_sent(const std::vector<std::int64_t>& numbers) {
  const std::scoped_lock lock(state_->mutex);
  state_->transaction(Sync::later, [&] {
    for (const std::int64_t number : numbers) state_->database.execute("DELETE FROM outbox WHERE number = ?", number);
  });
}

std::vector<OutboxDepth> Store::outbox_depths() const {
  const std::scoped_lock lock(state_->mutex);
  SqlRows rows = state_->database.query(
      "SELECT destination, priority, count(*), sum(length(body)) FROM outbox GROUP BY 1, 2 ORDER BY 1, 2");
  std::vector<OutboxDepth> depths;
  while (rows.next())
    depths.push_back({rows.text(0), static_cast<int>(rows.integer(1)), rows.integer(2), rows.integer(3)});
  return depths;
}

std::size_t Store::receive(const std::vector<InboxMessage>& messages) {
  const std::scoped_lock lock(state_->mutex);
  std::int64_t added = 0;
  state_->transaction(Sync::now, [&] {
    for (const InboxMessage& message : messages)
      added += state_->database.execute("INSERT INTO inbox VALUES (NULL, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
                                        message.sender, message.priority, now_in_microseconds(),
                                        checksum_of(message.sender, message), message.key, Blob{message.body});
    // A receiver that was killed may have written these rows and not synced them. A write forces the sync.
    if (added == 0)
      state_->database.execute("REPLACE INTO settings VALUES ('.duplicates_seen', ?)", now_in_microseconds());
  });
  return static_cast<std::size_t>(added);
}

std::vector<InboxMessage> Store::inbox(std::int64_t after, std::size_t max_messages) const {
  const std::scoped_lock lock(state_->mutex);
  SqlRows rows = state_->database.query(
      "SELECT sender, priority, key, body, number, time, checksum FROM inbox WHERE number > ? ORDER BY number", after);
  std::vector<InboxMessage> messages;
  while (messages.size() < max_messages && rows.next())
    messages.push_back(read_message<InboxMessage>(state_->database, rows));
  return messages;
}

}  // namespace tercet::agent
