#include "vm/qemu/qmp.h"

#include <poll.h>

#include <array>
#include <nlohmann/json.hpp>

#include "common/error.h"

namespace tercet::sandbox {
namespace {

constexpr std::size_t kMostMessageBytes = 1 << 20;
constexpr std::size_t kMostEventNames = 256;
constexpr int kMostDepth = 32;

nlohmann::json parse_message(const std::string& line) {
  const auto limit_depth = [](int depth, nlohmann::json::parse_event_t, const nlohmann::json&) {
    if (depth > kMostDepth) throw Error(Fault::unavailable, "QEMU sent a message that is nested too deeply");
    return true;
  };
  return nlohmann::json::parse(line, limit_depth, false);
}

}  // namespace

// Ids start from the clock, because QEMU may still send a reply that a killed server asked for.
Qmp::Qmp(Fd socket) : socket_(std::move(socket)), command_id_(Clock::now().time_since_epoch().count()) {
  execute("qmp_capabilities");
}

void Qmp::receive(Deadline deadline) {
  std::array<char, 16384> block;
  const std::size_t count = receive_some(socket_.get(), block, deadline);
  if (count == 0) throw Error(Fault::unavailable, "QEMU has exited");
  unread_.append(block.data(), count);
  for (std::size_t end = 0; (end = unread_.find('\n')) != std::string::npos; unread_.erase(0, end + 1)) {
    std::string line = unread_.substr(0, end);
    const nlohmann::json message = parse_message(line);
    if (message.contains("id") && message["id"] == command_id_) reply_ = std::move(line);
    if (message.contains("event") && message["event"].is_string() && events_.size() < kMostEventNames)
      events_.insert(message["event"].get<std::string>());
  }
  if (unread_.size() > kMostMessageBytes) throw Error(Fault::unavailable, "QEMU sent a message that is too long");
}

void Qmp::send(const std::string& command, const nlohmann::json& arguments) {
  command_ = command;
  reply_.reset();
  const nlohmann::json request{{"execute", command}, {"arguments", arguments}, {"id", ++command_id_}};
  send_all(socket_.get(), request.dump() + "\n", deadline());
}

bool Qmp::has_reply() {
  if (wait_for(socket_.get(), POLLIN, Clock::now())) receive(deadline());
  return reply_.has_value();
}

nlohmann::json Qmp::await_reply() {
  const Deadline limit = deadline();
  while (!reply_) receive(limit);
  nlohmann::json reply = parse_message(*reply_);
  if (reply.contains("error"))
    throw Error(Fault::unavailable, "QEMU refused " + command_ + ": " + reply["error"].dump());
  return std::move(reply["return"]);
}

nlohmann::json Qmp::execute(const std::string& command) { return execute(command, nlohmann::json::object()); }

nlohmann::json Qmp::execute(const std::string& command, const nlohmann::json& arguments) {
  send(command, arguments);
  return await_reply();
}

bool Qmp::take_event(const std::string& name) {
  has_reply();
  return events_.erase(name) > 0;
}

void Qmp::await_event(const std::string& name) {
  const Deadline limit = deadline();
  while (events_.erase(name) == 0) receive(limit);
}

}  // namespace tercet::sandbox
