#include "tools/command_stream.h"

#include "common/encoding.h"
#include "link/http_client.h"
#include "tools/json_fields.h"

namespace tercet::agent {
namespace {

// A frame is a byte of flags, a big-endian length, and JSON.
constexpr std::size_t kFrameHeadBytes = 5;
constexpr std::size_t kMaxFrameBytes = std::size_t{16} << 20;
constexpr std::size_t kOutputEndBytes = std::size_t{32} << 10;

}  // namespace

std::string start_command_request(const std::string& command) {
  const std::string message =
      dump_json({{"process", {{"cmd", "/bin/bash"}, {"args", {"-l", "-c", command}}}}, {"stdin", false}});
  std::string frame(1, '\0');
  for (const int shift : {24, 16, 8, 0}) frame += static_cast<char>(message.size() >> shift);
  return frame + message;
}

void CommandStream::feed(std::string_view bytes) {
  unread_ += bytes;
  while (unread_.size() >= kFrameHeadBytes) {
    std::size_t length = 0;
    for (const unsigned char byte : unread_.substr(1, 4)) length = length << 8 | byte;
    if (length > kMaxFrameBytes) throw NetworkError("the sandbox server's answer is not a command's stream", true);
    if (unread_.size() - kFrameHeadBytes < length) return;
    const Json message = json_or_null(std::string_view(unread_).substr(kFrameHeadBytes, length));
    unread_.erase(0, kFrameHeadBytes + length);
    take_event(field_of(message, "event"));
    if (message.contains("error")) take_error(message["error"]);
  }
}

void CommandStream::take_event(const Json& event) {
  started_ |= event.contains("start");
  for (const char* stream : {"stdout", "stderr"}) take_output(base64_decode(text_of(field_of(event, "data"), stream)));
  if (!event.contains("end")) return;
  const Json& end = event["end"];
  ending_ = end.contains("error") ? ToolResult{Outcome::failed, '[' + text_of(end, "status") + ']'} : ToolResult{};
}

void CommandStream::take_error(const Json& error) {
  const std::string code = text_of(error, "code");
  if (code == "deadline_exceeded" && started_)
    ending_ = {Outcome::failed, "[the command ran out of time, and was killed]"};
  else if (!started_ && code != "deadline_exceeded" && code != "unavailable" && code != "unauthenticated")
    ending_ = {Outcome::failed, text_of(error, "message")};
}

void CommandStream::take_output(std::string_view bytes) {
  const std::size_t room = std::min(kOutputEndBytes - head_.size(), bytes.size());
  head_ += bytes.substr(0, room);
  tail_ += bytes.substr(room);
  const std::size_t excess = tail_.size() - std::min(tail_.size(), kOutputEndBytes);
  tail_.erase(0, excess);
  dropped_ += excess;
}

ToolResult CommandStream::result() const {
  if (!ending_) throw NetworkError("the sandbox went away before the command ended", true);
  std::string text =
      as_utf8(head_ + (dropped_ > 0 ? "\n[" + std::to_string(dropped_) + " bytes left out]\n" : "") + tail_);
  add_line(text, ending_->content);
  return {ending_->outcome, text};
}

}  // namespace tercet::agent
