#include "api/signers.h"

#include <algorithm>
#include <thread>

#include "api/credentials.h"

namespace tercet::sandbox {

std::shared_ptr<const Signers::Reading> Signers::latest() {
  const std::scoped_lock lock(mutex_);
  return latest_;
}

std::shared_ptr<const Signers::Reading> Signers::begun_after(Deadline time) {
  const std::scoped_lock turn(reading_);
  if (auto known = latest(); known->begun > time) return known;
  std::this_thread::sleep_until(next_reading_);
  Reading reading{Clock::now()};
  for (SandboxInfo& sandbox : manager_.list())
    reading.signers.push_back({std::move(sandbox.id), std::move(sandbox.access_token)});
  next_reading_ = Clock::now() + std::max<Clock::duration>(std::chrono::seconds(1), 4 * (Clock::now() - reading.begun));
  const std::scoped_lock lock(mutex_);
  return latest_ = std::make_shared<const Reading>(std::move(reading));
}

std::optional<std::string> Signers::find(const HttpRequest& request) {
  const Deadline asked = Clock::now();
  for (const SandboxInfo& sandbox : manager_.list_own())
    if (is_signed_by(request, sandbox.access_token)) return sandbox.id;
  if (manager_.options().fleet == nullptr) return std::nullopt;
  for (auto reading = latest();; reading = begun_after(asked)) {
    for (const Signer& signer : reading->signers)
      if (is_signed_by(request, signer.token)) return signer.id;
    if (reading->begun > asked) return std::nullopt;
  }
}

}  // namespace tercet::sandbox
