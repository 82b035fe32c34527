#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "common/http.h"
#include "manager/manager.h"
#include "protocol/guest_call.h"

namespace tercet::sandbox::envd {

// The client's own time limit has passed.
class DeadlineExceeded : public Error {
 public:
  DeadlineExceeded() : Error(Fault::unavailable, "context deadline exceeded") {}
};

// An HTTP request for a guest. It waits for the guest, through a pause too, for as long as the client waits.
class GuestExchange {
 public:
  GuestExchange(HttpExchange& http, const GuestLease& guest) : http_(http), guest_(guest) {}

  HttpExchange& http() const { return http_; }
  const HttpRequest& request() const { return http_.request(); }
  const GuestLease& guest() const { return guest_; }
  void set_deadline(Deadline deadline) { deadline_ = deadline; }

  wire::Caller caller(const std::string& user) const;  // an empty user is the image's
  wire::Pairs environment() const;                     // that every command gets

  GuestCall call(const wire::Request& request) const;
  std::optional<wire::Reply> poll(GuestCall& call, Deadline until) const;  // nothing at `until`
  wire::Reply next(GuestCall& call) const;
  void write(GuestCall& call, std::string_view bytes) const;

  template <class Kind>
  Kind expect(GuestCall& call) const {
    return GuestCall::as<Kind>(next(call));
  }
  template <class Kind>
  Kind ask(const wire::Request& request) const {
    GuestCall made = call(request);
    return expect<Kind>(made);
  }
  // The next of a series. Nothing at its Done.
  template <class Kind>
  std::optional<Kind> next_item(GuestCall& call) const {
    wire::Reply reply = next(call);
    if (std::holds_alternative<wire::Done>(reply)) return std::nullopt;
    return GuestCall::as<Kind>(std::move(reply));
  }

 private:
  static constexpr std::chrono::milliseconds kCheckClientEvery{250};

  // Throws if the client no longer waits. Returns when to look again.
  Deadline check_client() const;

  HttpExchange& http_;
  const GuestLease& guest_;
  Deadline deadline_ = kNoDeadline;
  mutable Deadline next_check_ = Clock::now() + kCheckClientEvery;
};

std::string base_name(std::string_view path);

}  // namespace tercet::sandbox::envd
