#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <set>
#include <string>

#include "common/fd.h"

namespace tercet::sandbox {

// A client of the QEMU Machine Protocol. Every wait has a deadline, and a reply's size is limited.
class Qmp {
 public:
  explicit Qmp(Fd socket);

  nlohmann::json execute(const std::string& command);
  nlohmann::json execute(const std::string& command, const nlohmann::json& arguments);
  // The two halves of execute(). A reply that nobody waited for is skipped.
  void send(const std::string& command, const nlohmann::json& arguments);
  nlohmann::json await_reply();

  // Whether the event has come since the last time that this was true. Both throw once QEMU has gone.
  bool take_event(const std::string& name);
  void await_event(const std::string& name);

  int socket() const { return socket_.get(); }
  bool has_reply();

  // Long enough for a loaded host, and for QEMU to find its disk again after a server's restart.
  static Deadline deadline() { return Clock::now() + std::chrono::seconds(60); }

 private:
  void receive(Deadline deadline);

  Fd socket_;
  std::string unread_;
  std::string command_;
  std::uint64_t command_id_;
  std::optional<std::string> reply_;
  std::set<std::string> events_;
};

}  // namespace tercet::sandbox
