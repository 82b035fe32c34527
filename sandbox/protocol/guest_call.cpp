#include "protocol/guest_call.h"

#include <algorithm>
#include <array>

#include "protocol/codec.h"

namespace tercet::sandbox {

GuestCall::GuestCall(GuestLink& link, const wire::Request& request, Deadline deadline) {
  const std::string message = wire::pack_request(request);
  stream_ = link.open();
  stream_->write(message, deadline);
}

std::optional<wire::Reply> GuestCall::poll(Deadline deadline) {
  std::array<char, 16384> block;
  while (const std::size_t missing = wire::missing_bytes(partial_)) {
    const auto count = stream_->read({block.data(), std::min(missing, block.size())}, deadline);
    if (!count) return std::nullopt;
    if (*count == 0) throw Error(Fault::unavailable, "the guest hung up before its reply");
    partial_.append(block.data(), *count);
  }
  wire::Reply reply = wire::unpack_reply(partial_);
  partial_.clear();
  if (const auto* failure = std::get_if<wire::Failure>(&reply))
    throw wire::Refusal(failure->problem, failure->message.substr(0, 8192));
  return reply;
}

wire::Reply GuestCall::next(Deadline deadline) {
  auto reply = poll(deadline);
  if (!reply) throw Error(Fault::unavailable, "the guest did not answer in time");
  return std::move(*reply);
}

std::size_t GuestCall::write_some(std::string_view bytes, Deadline deadline) {
  try {
    return stream_->write_some(bytes, deadline);
  } catch (const Error&) {
    poll(Clock::now());
    throw;
  }
}

void GuestCall::refuse_unexpected_reply() { throw wire::Violation("the reply does not fit the request"); }

GuestRun run_in_guest(GuestLink& link, const wire::StartProcess& start, Deadline deadline) {
  constexpr std::size_t kMaxOutput = std::size_t{1} << 20;
  GuestCall call(link, start, deadline);
  call.expect<wire::Started>(deadline);
  GuestRun run;
  while (Clock::now() < deadline) {
    wire::Reply reply = call.next(deadline);
    if (const auto* ended = std::get_if<wire::Ended>(&reply)) {
      run.status = ended->signal == 0 ? ended->code : 128 + ended->signal;
      return run;
    }
    run.output.append(GuestCall::as<wire::Output>(std::move(reply)).bytes, 0, kMaxOutput - run.output.size());
  }
  throw Error(Fault::unavailable, "the guest's command did not end in time");
}

GuestUsage GuestLink::usage(Deadline deadline) {
  const auto reply = GuestCall(*this, wire::ReportUsage{}, deadline).expect<wire::Usage>(deadline);
  return reply;
}

void GuestLink::sync_disk(Deadline deadline) {
  GuestCall(*this, wire::SyncDisk{}, deadline).expect<wire::Done>(deadline);
}

std::unique_ptr<GuestStream> GuestLink::dial(std::uint16_t port, Deadline deadline) {
  GuestCall call(*this, wire::Dial{port}, deadline);
  call.expect<wire::Done>(deadline);
  return call.release();
}

}  // namespace tercet::sandbox
