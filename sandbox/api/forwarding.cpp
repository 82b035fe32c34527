#include "api/forwarding.h"

#include <algorithm>
#include <array>
#include <thread>

#include "api/member_stream.h"
#include "api/proxy.h"
#include "common/http_wire.h"
#include "common/text.h"

namespace tercet::sandbox {
namespace {

constexpr const char* kHopsHeader = "Tercet-Fleet-Hops";
constexpr const char* kChosenHeader = "Tercet-Fleet-Chosen";
constexpr int kMostHops = 8;
constexpr std::chrono::milliseconds kRoutingPause{100};

// Not a 502, by which the SDKs would take the sandbox to be gone.
HttpError lost_on_the_way(const Member& member, const std::exception& cause) {
  return {503, "the member at " + member.url() +
                   " did not finish its answer, and may have done what was asked: " + cause.what()};
}

}  // namespace

Forwarding::Forwarding(Fleet& fleet, HttpExchange& exchange, std::string domain, const std::string* body)
    : fleet_(fleet),
      exchange_(exchange),
      domain_(std::move(domain)),
      body_(body),
      hops_(parse_integer<std::uint8_t>(exchange.request().headers.get(kHopsHeader)).value_or(0)),
      is_chosen_(exchange.request().headers.find(kChosenHeader).has_value()) {}

std::unique_ptr<GuestStream> Forwarding::dial(const Member& member) {
  if (hops_ >= kMostHops)
    throw HttpError(503, "the request goes in circles: does each member's --advertise lead to that member?");
  try {
    // As when a host restarts within its last member's lease.
    if (fleet_.has_address_of(member))
      throw Error(Fault::unavailable, "member " + fleet_.id() + " has its address too");
    std::vector<std::string> there;  // any of which may be the one that answers
    for (const Member& other : fleet_.members())
      if (other.address == member.address) there.push_back(other.id);
    return std::make_unique<MemberStream>(member, [&fleet = fleet_, there] {
      return std::ranges::all_of(there, [&](const std::string& id) { return fleet.is_lost(id); });
    });
  } catch (const Error& error) {
    obstacle_ = "member " + member.id + ": " + error.what();
    return nullptr;
  }
}

HttpHeaders Forwarding::marks(bool is_chosen) const {
  HttpHeaders headers{{kHopsHeader, std::to_string(hops_ + 1)}, {kDomainHeader, domain_}};
  if (is_chosen) headers.add(kChosenHeader, "1");
  return headers;
}

int Forwarding::relay(const Member& member, GuestStream& stream, bool is_chosen) try {
  proxy_exchange(exchange_, stream, {.for_member = marks(is_chosen), .body = body_});
  return exchange_.status();
} catch (const std::exception& failure) {
  throw lost_on_the_way(member, failure);
}

Reply Forwarding::call(const Member& member, GuestStream& stream, const std::string& target) try {
  HttpRequest request = exchange_.request();
  request.target = target;
  stream.write(proxied_request(request, {.for_member = marks(true), .body = body_}), kNoDeadline);
  HttpReader reader([&](std::span<char> into) { return read_while_client_waits(exchange_, stream, into); });
  const HttpHead head = reader.read_response(false);
  Reply reply{head.status};
  if (const auto wait = head.headers.find("Retry-After")) reply.headers.add("Retry-After", *wait);
  std::array<char, 4096> block{};
  while (const std::size_t count = reader.read_body(block)) reply.json.append(block.data(), count);
  return reply;
} catch (const std::exception& failure) {
  throw lost_on_the_way(member, failure);
}

Reply Forwarding::ask(const Member& member, const std::string& target) {
  const std::unique_ptr<GuestStream> stream = dial(member);
  if (!stream) throw HttpError(503, obstacle_);
  return call(member, *stream, target);
}

int Forwarding::to_owner(const std::string& sandbox, bool wakes, const Here& here) {
  using Kind = Whereabouts::Kind;
  const Deadline deadline = Clock::now() + 2 * fleet_.lease() + std::chrono::seconds(5);
  bool may_move = wakes && !is_chosen_;
  for (bool is_first = true;; is_first = false) {
    try {
      const Whereabouts where = fleet_.locate(sandbox, is_first && hops_ == 0, is_chosen_);
      if (where.kind == Kind::here) {
        if (std::exchange(may_move, false) && fleet_.make_way(sandbox)) continue;
        return here();
      }
      if (where.kind == Kind::unsettled)
        obstacle_ = "its owner has only just been lost";
      else if (const auto stream = dial(where.member))
        return relay(where.member, *stream, where.kind == Kind::heir);
    } catch (const Moved& moved) {
      if (exchange_.status() != 0) throw;
      obstacle_ = moved.what();
    }
    if (Clock::now() > deadline || exchange_.client_gone())
      throw HttpError(503, "sandbox " + sandbox + " cannot be reached: " + obstacle_);
    if (!is_first) std::this_thread::sleep_for(kRoutingPause);
  }
}

int Forwarding::to_member(const std::string& member, const Here& here) {
  if (member == fleet_.id()) return here();
  for (const Member& other : fleet_.members(fleet_.is_lost(member))) {
    if (other.id != member || other.state == MemberState::gone) continue;
    const std::unique_ptr<GuestStream> stream = dial(other);
    if (!stream) throw HttpError(503, obstacle_);
    return relay(other, *stream, false);
  }
  return here();
}

int Forwarding::to_keeper_of(const std::string& idempotency_key, const Here& here) {
  const std::vector<Member> members = fleet_.members();
  const Member* keeper = member_for(members, idempotency_key, false);
  if (hops_ > 0 || is_chosen_ || keeper == nullptr || keeper->id == fleet_.id()) return here();
  const std::unique_ptr<GuestStream> stream = dial(*keeper);
  return stream ? relay(*keeper, *stream, false) : here();
}

Reply Forwarding::place(const std::string& origin, const std::function<Reply()>& here) {
  obstacle_ = "all are draining";
  if (is_chosen_) return here();
  const std::string key = exchange_.request().headers.get("Idempotency-Key").substr(0, 255);
  for (const Member& member : fleet_.candidates(origin, key)) {
    if (member.id == fleet_.id()) {
      fleet_.note_placed(member.id, "");
      return here();
    }
    const std::unique_ptr<GuestStream> stream = dial(member);
    if (!stream) continue;
    fleet_.note_placed(member.id, key);
    Reply reply = call(member, *stream, exchange_.request().target);
    if (reply.status >= 300) fleet_.note_refused(key);
    return reply;
  }
  throw HttpError(503, "no member takes new sandboxes: " + obstacle_);
}

}  // namespace tercet::sandbox
