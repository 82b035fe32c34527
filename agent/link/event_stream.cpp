#include "link/event_stream.h"

#include <utility>

namespace tercet::agent {

std::vector<ServerEvent> EventStreamParser::feed(std::string_view bytes) {
  std::vector<ServerEvent> events;
  for (const char byte : bytes) {
    if (std::exchange(after_return_, byte == '\r') && byte == '\n') continue;
    if (byte == '\r' || byte == '\n') {
      take_line(events);
      line_.clear();
    } else {
      line_ += byte;
    }
  }
  return events;
}

void EventStreamParser::take_line(std::vector<ServerEvent>& events) {
  std::string_view line = line_;
  if (std::exchange(first_line_, false) && line.starts_with("\xEF\xBB\xBF")) line.remove_prefix(3);
  if (line.empty()) {
    ServerEvent event = std::exchange(event_, {.id = event_.id});
    if (event.data.empty()) return;
    event.data.pop_back();
    if (event.type.empty()) event.type = "message";
    events.push_back(std::move(event));
    return;
  }
  const std::size_t colon = line.find(':');
  const std::string_view field = line.substr(0, colon);
  std::string_view value = colon == std::string_view::npos ? "" : line.substr(colon + 1);
  if (value.starts_with(' ')) value.remove_prefix(1);
  if (field == "data")
    event_.data.append(value).push_back('\n');
  else if (field == "event")
    event_.type = value;
  else if (field == "id")
    event_.id = value;
}

}  // namespace tercet::agent
