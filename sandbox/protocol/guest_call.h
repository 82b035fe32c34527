#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>

#include "protocol/guest_link.h"
#include "protocol/messages.h"

namespace tercet::sandbox {

// One request to the agent, and its replies. Destroying it hangs up; a process that it started lives on.
class GuestCall {
 public:
  GuestCall(GuestLink& link, const wire::Request& request, Deadline deadline);

  // Nothing at the deadline. A Failure is thrown as wire::Refusal, and a lost stream as Fault::unavailable.
  std::optional<wire::Reply> poll(Deadline deadline);
  wire::Reply next(Deadline deadline);  // the deadline is Fault::unavailable too

  template <class Kind>
  static Kind as(wire::Reply reply) {
    if (!std::holds_alternative<Kind>(reply)) refuse_unexpected_reply();
    return std::get<Kind>(std::move(reply));
  }
  template <class Kind>
  Kind expect(Deadline deadline) {
    return as<Kind>(next(deadline));
  }

  // Raw bytes after the request. If the agent has given up, this throws its reason.
  std::size_t write_some(std::string_view bytes, Deadline deadline);
  void finish_writing() { stream_->close_write(); }
  std::unique_ptr<GuestStream> release() { return std::move(stream_); }

 private:
  [[noreturn]] static void refuse_unexpected_reply();

  std::unique_ptr<GuestStream> stream_;
  std::string partial_;
};

struct GuestRun {
  int status = 0;      // 128 + N after signal N
  std::string output;  // the first MiB of stdout and stderr together
};

// Runs a command to its end.
GuestRun run_in_guest(GuestLink& link, const wire::StartProcess& start, Deadline deadline);

}  // namespace tercet::sandbox
