#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace tercet::agent {

struct ServerEvent {
  std::string type;  // "message" unless the server named one
  std::string data;
  std::string id;  // the latest that the stream gave

  bool operator==(const ServerEvent&) const = default;
};

// Parses text/event-stream, however its bytes are split. An event that the stream's end cuts short is never given.
class EventStreamParser {
 public:
  std::vector<ServerEvent> feed(std::string_view bytes);

 private:
  void take_line(std::vector<ServerEvent>& events);

  std::string line_;
  ServerEvent event_;
  bool first_line_ = true;
  bool after_return_ = false;
};

}  // namespace tercet::agent
